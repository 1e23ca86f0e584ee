"""Runs the user's code ahead of time, on fake tensors or on made-up ones, and leaves no mark."""

import contextlib
import dataclasses
import functools
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim._compat.torch_tensors import (
    DATA_DEPENDENT_ERRORS,
    FakeTensor,
    quiet_fake_tensors,
)
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS, Draw
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.tracing.draws import missing_key
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recorder import LIBRARIES, Recorder
from jaxtorch_prim.tracing.trace import NO_FACTS, Discovery, Facts, Trace, with_discoveries

Run = Callable[[Any, Tensors], Tensors]


class Trial(OperatorGuard):
    """A run on made-up values. It must not reach the module's own memory, even through NumPy."""


def record(run: Run, inputs: Sequence[Spec], device_type: str, facts: Facts = NO_FACTS) -> Trace:
    """Runs `run(recorder, fake_tensors)`. Raises UnsupportedCodeError where no backend would do."""
    device = torch.device(device_type)
    return with_discoveries(lambda f: continue_recording(Recorder(device, f), run, inputs), facts)


def replay(run: Run, inputs: Sequence[Spec], device_type: str) -> Graph:
    """Records code of our own, and computes nothing ahead. Raises TracingError if it fails."""
    return record(run, inputs, device_type, Facts(writes_literals=True)).require_graph()


def continue_recording(recorder: Recorder, run: Run, inputs: Sequence[Spec]) -> Trace:
    """Records `run` on further inputs, after whatever the recorder holds. May raise Discovery."""
    impurities: list[str] = []
    failure = None
    try:
        with _without_side_effects(impurities):
            tensors = recorder.placeholders(inputs)
            with recorder.watching(mark_draws=True):
                recorded = recorder.finish(run(recorder, tensors))
    except (UnsupportedCodeError, Discovery):
        raise
    except Exception as error:
        failure = error
    finally:
        for tensor in recorder.captured.values():
            # The code called backward() on a module in its closure.
            if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
                tensor.grad = None
    facts = _learnt(recorder, impurities)
    if failure is not None:
        try:
            return _failed(failure, facts)
        finally:
            del failure  # Its traceback holds this frame.
    if facts.impurity:
        return Trace(None, facts.impurity, facts=facts)
    graph = pruned(recorded, recorded.outputs)
    if needs_key := _keyless_draws(graph):
        raise missing_key(needs_key[0].op)
    facts |= Facts(has_idle_draws=bool(_keyless_draws(recorded)))
    outputs, captured = (*map(Spec.of, graph.outputs),), (*recorder.captured.values(),)
    return Trace(graph, outputs=outputs, facts=facts, captured=captured)


def _keyless_draws(graph: Graph) -> list[Draw]:
    return [node.op for node in graph.nodes if isinstance(node.op, Draw) and node.args[0] is None]


def _learnt(guard: OperatorGuard, impurities: Sequence[str]) -> Facts:
    impurity = next(iter(impurities), None)
    return guard.facts | Facts(steers_generator=guard.draws.steered, impurity=impurity)


def _failed(error: Exception, facts: Facts) -> Trace:
    if isinstance(error, TracingError):
        return Trace(None, str(error), facts=facts)
    if isinstance(error, DATA_DEPENDENT_ERRORS):
        obstacle = f"its control flow or a shape depends on values ({error})"
    else:
        summary = str(error).strip().partition("\n")[0]
        obstacle = f"it needs real data ({type(error).__name__}: {summary})"
        facts |= Facts(leaves_torch=True)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
    # A trace is kept, and frames would keep the program and the whole recording.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return Trace(None, obstacle + place, error, facts=facts)


@contextlib.contextmanager
def _without_side_effects(impurities: list[str]) -> Iterator[None]:
    """Puts the global generators back, and adds to `impurities` if the code drew from one."""
    # One at a time: this borrows several process-wide settings.
    with GLOBAL_GENERATORS, clean_thread_state(), quiet_fake_tensors(), uncompiled:
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        try:
            yield
        finally:
            same_numpy = repr(np.random.get_state(legacy=False)) == repr(numpy_state)
            if random.getstate() != python_state or not same_numpy:
                impurities.append("it draws from NumPy's or Python's global generator")
                random.setstate(python_state)
                np.random.set_state(numpy_state)


def try_out(run: Run, inputs: Sequence[Spec], device_type: str, failed: Trace, name: str) -> Trace:
    """Returns the failed trace, with what a run on made-up values adds to it."""
    errors = []
    for make in (_fractions, _identity):
        try:
            attempt = functools.partial(_run_trial, run, inputs, device_type, make, failed)
            return with_discoveries(attempt, failed.facts)
        except UnsupportedCodeError:
            raise
        except Exception as error:
            errors.append(error)
    errors[0].add_note(
        f"This was raised while jaxtorch_prim ran '{name}' on made-up values to find the shapes "
        "of its results. If the values are the cause, pass out_shapes= to make_primitive."
    )
    raise errors[0]


def _run_trial(
    run: Run,
    inputs: Sequence[Spec],
    device_type: str,
    make: Callable[[Spec], torch.Tensor],
    failed: Trace,
    facts: Facts,
) -> Trace:
    def once() -> tuple[Tensors, Trial]:
        trial = Trial(torch.device(device_type), facts)
        tensors = [make(spec).to(trial.device, getattr(torch, spec.dtype)) for spec in inputs]
        trial.adopt(tensors)
        with trial.watching(mark_draws=True):
            return run(trial, tensors), trial

    impurities: list[str] = []
    with _without_side_effects(impurities):
        results, first = once()
        if first.generators:
            # A generator that the code seeds in each call starts from the same state again.
            _, second = once()
            starts = [[state.tolist() for state in t.generators.values()] for t in (first, second)]
            if starts[0] != starts[1]:
                impurities.append("it draws from a torch.Generator that outlives the call")
            for generator, state in first.generators.items():
                generator.set_state(state)
    return dataclasses.replace(
        failed,
        outputs=(*map(Spec.of, results),),
        facts=_learnt(first, impurities),
        captured=(*first.captured.values(),),
    )


def _fractions(spec: Spec) -> torch.Tensor:
    """Distinct values that are valid for logarithms and probabilities, and index 0."""
    if not spec.is_inexact:
        return torch.full(spec.shape, int(spec.dtype == "bool"))
    return torch.empty(spec.shape).uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))


def _identity(spec: Spec) -> torch.Tensor:
    """Positive-definite matrices, and sizes or counts of 1."""
    if spec.is_inexact and len(spec.shape) >= 2:
        return torch.eye(*spec.shape[-2:]).expand(spec.shape).clone()
    return torch.ones(spec.shape)
