"""Runs the user's code ahead of time, on fake tensors or on made-up ones, and leaves no mark."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
from jaxtorch_prim.snapshot.holders import RandomGenerator
from jaxtorch_prim.snapshot.undo import UndoLog
from jaxtorch_prim.tracing.draws import missing_key
from jaxtorch_prim.tracing.global_generators import global_generators_kept
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.interrupts import LIBRARIES, held_interrupts
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.trace import NO_FACTS, Discovery, Facts, Trace, with_discoveries

Run = Callable[[Any, Tensors], Tensors]


class Trial(OperatorGuard):
    """A run on made-up values. It must not reach the module's own memory, even through NumPy."""


def record(run: Run, inputs: Sequence[Spec], device_type: str, facts: Facts = NO_FACTS) -> Trace:
    """Runs `run(recorder, fake_tensors)`. Raises UnsupportedCodeError where no backend would do."""
    device = torch.device(device_type)
    return with_discoveries(lambda f: continue_recording(Recorder(device, f), run, inputs), facts)


def record_internal(run: Run, inputs: Sequence[Spec], device_type: str) -> Graph:
    """Records the package's own code, and folds no constants. Raises TracingError if it fails."""

    def attempt(facts: Facts) -> Trace:
        recorder = Recorder(torch.device(device_type), facts, is_users_code=False)
        return continue_recording(recorder, run, inputs)

    return with_discoveries(attempt, Facts(writes_literals=True)).require_graph()


def continue_recording(recorder: Recorder, run: Run, inputs: Sequence[Spec]) -> Trace:
    """Records `run` on further inputs, after whatever the recorder holds. May raise Discovery."""
    impurities: list[str] = []
    failure = None
    try:
        with _leaving_no_mark(recorder, impurities):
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
    return Trace(graph, outputs=outputs, facts=facts, captured=captured, changed=_changed(recorder))


def _keyless_draws(graph: Graph) -> list[Draw]:
    return [node.op for node in graph.nodes if isinstance(node.op, Draw) and node.args[0] is None]


def _learnt(guard: OperatorGuard, impurities: Sequence[str]) -> Facts:
    impurity = next(iter(impurities), None)
    known = dataclasses.replace(guard.facts, generator_states=None)
    return known | Facts(steers_generator=guard.draws.steered, impurity=impurity)


def _changed(guard: OperatorGuard) -> tuple[str, ...]:
    assert guard.undo_log is not None
    return tuple(dict.fromkeys(change.path for change in guard.undo_log.undone))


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
def _leaving_no_mark(guard: OperatorGuard, impurities: list[str]) -> Iterator[None]:
    """Puts the user's objects and generators back. Adds to `impurities` if the code drew."""
    log = guard.undo_log = guard.undo_log or UndoLog()
    # One at a time: this borrows several process-wide settings.
    with (
        held_interrupts(),
        GLOBAL_GENERATORS,
        clean_thread_state(),
        quiet_fake_tensors(),
        uncompiled,
        _unoptimised_torchscript(),
        global_generators_kept(guard.facts, impurities),
    ):
        try:
            log.redo()
            yield
        finally:
            log.undo()
            drawn = (change for change in log.undone if isinstance(change.holder, RandomGenerator))
            impurities += (f"it draws from the generator {change.path}" for change in drawn)


def _unoptimised_torchscript() -> contextlib.AbstractContextManager[None]:
    """Its optimiser would fold constants into fake tensors, and keep those for later runs."""
    optimising = getattr(torch.jit, "optimized_execution", None)
    return optimising(False) if optimising else contextlib.nullcontext()


def try_out(run: Run, inputs: Sequence[Spec], device_type: str, failed: Trace, name: str) -> Trace:
    """Runs code that does not trace on made-up values, and adds its shapes to the failed trace."""
    errors = []
    for make in MADE_UP_VALUES:
        try:
            return _with_trial(failed, functools.partial(run_trial, run, inputs, device_type, make))
        except UnsupportedCodeError:
            raise
        except Exception as error:
            errors.append(error)
    errors[0].add_note(
        f"This was raised while jaxtorch_prim ran '{name}' on made-up values to find the shapes "
        "of its results. If the values are the cause, pass out_shapes= to make_primitive."
    )
    raise errors[0]


def _with_trial(failed: Trace, attempt: Callable[[Facts], tuple[Tensors, Trial]]) -> Trace:
    results, first = attempt(failed.facts)
    facts = first.facts
    if first.generators:
        # A generator that the code seeds in each call starts from the same state again.
        _, second = attempt(facts)
        starts = [[state.tolist() for state in t.generators.values()] for t in (first, second)]
        if starts[0] != starts[1]:
            facts |= Facts(impurity="it draws from a torch.Generator that outlives the call")
        for generator, state in first.generators.items():
            generator.set_state(state)
    outputs, captured = (*map(Spec.of, results),), (*first.captured.values(),)
    return dataclasses.replace(
        failed, outputs=outputs, facts=facts, captured=captured, changed=_changed(first)
    )


def run_trial(
    run: Run,
    inputs: Sequence[Spec],
    device_type: str,
    make: Callable[[Spec], torch.Tensor],
    facts: Facts,
) -> tuple[Tensors, Trial]:
    """Returns the results on the values that `make` gives, and the guard, with the facts learnt."""

    def attempt(facts: Facts) -> tuple[Tensors, Trial]:
        trial = Trial(torch.device(device_type), facts)
        impurities: list[str] = []
        with _leaving_no_mark(trial, impurities):
            tensors = [make(spec).to(trial.device, getattr(torch, spec.dtype)) for spec in inputs]
            trial.adopt(tensors)
            with trial.watching(mark_draws=True):
                results = run(trial, tensors)
        trial.facts = _learnt(trial, impurities)
        return results, trial

    return with_discoveries(attempt, facts)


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


MADE_UP_VALUES = _fractions, _identity
