"""Checks that a case's contenders agree, then times them in turn."""

import dataclasses
import gc
import math
import random
import statistics
import textwrap
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from bench import memory
from bench.apart import Apart, FailedApart
from bench.case import DEVICE, OURS, SLOW_TO_SET_UP, Case, Check, Run, Unavailable

Record = dict[str, Any]

_FEWEST_ROUNDS = 3
# A compiler's error can fill pages.
_LONGEST_PEER_NOTE = 300
# Long enough for another process's threads to stop spinning.
_PAUSE_SECONDS = 0.04


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    sample_seconds: float
    compiles: bool = True


FULL = Effort(rounds=15, sample_seconds=0.03)
QUICK = Effort(rounds=3, sample_seconds=0.002, compiles=False)


def measure(case: Case, effort: Effort, progress: Callable[[float], None]) -> Record:
    runs, notes, failed = _set_up(case, effort)
    repeats = {name: _on(run, _repeats, effort.sample_seconds) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order, shuffler = list(runs), random.Random(0)
    gc.collect()
    start = time.perf_counter()
    for done in range(effort.rounds):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > case.seconds:
            break
        progress(done / effort.rounds)
        # So that no contender always inherits the same one's caches and spinning threads.
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(_on(runs[name], _sample, repeats[name]) / case.calls)
    times = {name: _summary(taken) for name, taken in samples.items()}
    weighs = any(target.memory for target in case.targets)
    peaks = {name: _on(run, memory.peak) for name, run in runs.items() if weighs}
    found = {"times": times, "memory": peaks, "notes": notes, "failed": failed}
    return {"name": case.name, "point": case.point} | found


def _on(run: Run, function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(run, *args)`, from the process that the contender is in."""
    if not isinstance(run, Apart):
        return function(run, *args)
    time.sleep(_PAUSE_SECONDS)
    return run.apply(function, *args)


def _sample(run: Run, repeats: int) -> float:
    # As in a training loop, a step follows one of its own kind, and finds its memory.
    run()
    return _time(run, repeats)


def count(check: Check) -> Record:
    record = {"name": check.name, "at_most": check.at_most}
    try:
        return record | {"counts": dict(check.count()), "notes": [], "failed": False}
    except Exception as error:
        return record | {"counts": {}, "notes": [_failure(error)], "failed": True}


def _set_up(case: Case, effort: Effort) -> tuple[dict[str, Run], list[str], bool]:
    """A contender that fails is left out, so that it does not cost the rest of a long run."""
    runs, notes, failed = {}, [], False
    reference, expected = next(iter(case.contenders)), None
    tolerance = case.tolerance() if callable(case.tolerance) else case.tolerance
    for name, build in case.contenders.items():
        if name in SLOW_TO_SET_UP and not effort.compiles:
            notes.append(f"{name} skipped: it takes long to compile")
            continue
        try:
            run = build()
            result = run()
            if name == reference:
                expected = jax.tree.map(lambda leaf: _tensor(leaf).clone(), result)
            else:
                _require_equal(result, expected, tolerance)
            runs[name] = run
        except Unavailable as reason:
            notes.append(f"{name} skipped: {reason}")
        except Exception as error:
            note = f"{name} {_failure(error)}"
            is_peer = name != reference and not name.startswith(OURS)
            notes.append(textwrap.shorten(note, _LONGEST_PEER_NOTE) if is_peer else note)
            failed |= not is_peer
            if name == reference:
                break
    return runs, notes, failed


def _failure(error: Exception) -> str:
    text = str(error) if isinstance(error, FailedApart) else f"{type(error).__name__}: {error}"
    return f"failed: {' '.join(text.split())}"


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.tensor(np.asarray(value), device=DEVICE)


def _require_equal(result: Any, expected: Any, tolerance: float) -> None:
    sizes = [leaf.abs().max().item() for leaf in jax.tree.leaves(expected)] if tolerance else [0]
    # A gradient that is zero, as an attention key's bias has, holds nothing but rounding.
    zero = 1e-5 * statistics.median(sizes)

    def compare(actual: Any, wanted: torch.Tensor) -> None:
        size = wanted.abs().max().item() if tolerance else 0
        limit = zero if size < zero else tolerance * size
        torch.testing.assert_close(_tensor(actual), wanted, rtol=0, atol=limit)

    jax.tree.map(compare, result, expected)


def _repeats(run: Run, sample_seconds: float) -> int:
    first = _time(run, 1)
    # The least of several, since one cold or interrupted run would make every sample too short.
    seconds = first if first > sample_seconds else min(_time(run, 1) for _ in range(5))
    return math.ceil(sample_seconds / seconds)


def _time(run: Run, repeats: int) -> float:
    """JAX runs wait for their own results. Torch's queued kernels are waited for here."""
    _wait_for_torch()
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        _wait_for_torch()
        return (time.perf_counter() - start) / repeats
    finally:
        gc.enable()


def _wait_for_torch() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _summary(samples: list[float]) -> Record:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {"median": median, "quartiles": [low, high], "samples": samples}
