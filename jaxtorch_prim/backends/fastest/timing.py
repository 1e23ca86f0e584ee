"""Compiles a lowering rule on its own, runs it, and compares its results with the default's."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jaxtorch_prim.backends.stablehlo.fallback import call_lowered
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.program import Program

Run = Callable[[], Sequence[jax.Array]]

_SAMPLE_SECONDS = 0.01
# By then the handler's workers have ended the OpenMP teams that an earlier candidate used.
_SETTLING_SECONDS = 0.12
_SPARE_BYTES = 256 << 20


def compiled(rule: Callable[..., Any], program: Program, arrays: Sequence[jax.Array]) -> Run:
    """Raises MemoryError for a rule that needs far more than the program's graph does."""

    def call(*operands: jax.Array) -> list[jax.Array]:
        return call_lowered(rule, program, operands)

    executable = jax.jit(call).lower(*arrays).compile()
    # As for long sequences, where XLA writes out the scores that fused attention never holds.
    needed = getattr(executable.memory_analysis(), "temp_size_in_bytes", 0)
    made = (value for node in program.trace().require_graph().nodes for value in node.allocations)
    if needed > _SPARE_BYTES and needed > 2 * sum(v.span * v.dtype.itemsize for v in made):
        raise MemoryError(f"it would take {needed >> 20} MB")
    return lambda: jax.block_until_ready(executable(*arrays))


def _seconds_of(run: Run) -> float:
    """One sample of a call's time. As in a loop, each timed call follows another."""
    run()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS or not count:
        run()
        count += 1
    return elapsed / count


def side_by_side(runs: Mapping[str, Run], rounds: int, deadline: float) -> dict[str, float]:
    """The runs take turns, so that other work on the machine hinders them alike.

    That work only ever adds time, so the second least sample counts. The least may be luck.
    """
    time.sleep(_SETTLING_SECONDS)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(_seconds_of(run))
        if time.monotonic() > deadline:
            break
    return {name: statistics.median_low(sorted(taken)[:3]) for name, taken in samples.items()}


def tolerance_for(graph: Graph) -> float:
    """Half of the digits of the narrowest floats in the graph, and of float32 at most."""
    dtypes = {value.dtype for value in graph.values() if value.dtype.is_floating_point}
    return math.sqrt(max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float64}))


def first_difference(
    found: Sequence[jax.Array], expected: Sequence[jax.Array], tolerance: float
) -> int | None:
    """Returns the position of a result that differs by more than rounding, or None.

    Floats are compared by their root mean square, since rounding can move a few elements across a
    corner such as ReLU's. A result that cancels to zero is measured against the other results.
    """
    sizes = [_size(np.asarray(y)) for y in expected if _is_inexact(y)]
    floor = tolerance * statistics.median_high([size for size in sizes if size] or [0])
    for position, pair in enumerate(zip(found, expected, strict=True)):
        a, b = map(np.asarray, pair)
        if _is_inexact(b):
            is_finite = np.isfinite(b)
            a, b, rest = a[is_finite], b[is_finite], (a[~is_finite], b[~is_finite])
            error = _size(_widened(a) - _widened(b)) if np.isfinite(a).all() else math.inf
            agrees = error <= tolerance * max(_size(b), 10 * floor) and np.array_equal(*rest)
        else:
            agrees = np.array_equal(a, b)
        if not agrees:
            return position
    return None


def _is_inexact(x: Any) -> bool:
    return jax.numpy.issubdtype(x.dtype, np.inexact)


def _widened(x: np.ndarray) -> np.ndarray:
    return x if x.dtype.kind in "fc" and x.itemsize >= 4 else x.astype(np.float32)


def _size(x: np.ndarray) -> float:
    magnitudes = np.abs(_widened(x)[np.isfinite(x)])
    top = float(magnitudes.max(initial=0))
    return top * math.sqrt(np.square(magnitudes / top).mean()) if top else 0
