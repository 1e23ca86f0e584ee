"""Runs the user's code ahead of time, on fake tensors, and leaves no mark."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim._compat.torch_tensors import (
    DATA_DEPENDENT_ERRORS,
    FakeTensor,
    quiet_fake_tensors,
)
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.guard import global_generators
from jaxtorch_prim.guard.draws import missing_key
from jaxtorch_prim.guard.facts import NO_FACTS, Discovery, Facts, with_discoveries
from jaxtorch_prim.guard.interrupts import LIBRARIES, held_interrupts
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.undo import UndoLog
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS, Draw, finish_queued_work
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.kinds import Assume, AssumeShape, is_outside
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.trace import NO_ASSUMPTIONS, Assumptions, Trace

Run = Callable[[Any, Tensors], Tensors]


def record(
    run: Run,
    inputs: Sequence[Spec],
    device_type: str,
    facts: Facts = NO_FACTS,
    assumptions: Assumptions = NO_ASSUMPTIONS,
    example: Tensors | None = None,
    *,
    is_ahead: bool = True,
) -> Trace:
    """Runs `run(recorder, fake_tensors)`. Raises UnsupportedCodeError where no backend would do.

    `example` has real inputs, whose path the graph takes where `assumptions` leave that open. A
    recording that is not ahead of time runs beside the user's own thread: see `UndoLog`.
    """
    recorders: list[Recorder] = []

    def attempt(assumptions: Assumptions, facts: Facts) -> Trace:
        recorders[:] = [Recorder(torch.device(device_type), facts, assumptions, example=example)]
        recorders[0].undo_log = UndoLog(is_ahead=is_ahead)
        return continue_recording(recorders[0], run, inputs)

    first = None
    try:
        first = with_discoveries(functools.partial(attempt, assumptions), facts)
    except UnsupportedCodeError:
        if not recorders[0].sizes.sites:
            raise
    if first and (first.graph or first.wants_answers or not recorders[0].sizes.sites):
        return first
    # A symbol may be at fault, as for an operator that takes only plain numbers.
    plain = functools.partial(attempt, assumptions._replace(has_symbols=False))
    second = with_discoveries(plain, facts)
    if first is None or second.graph or second.wants_answers:
        return second
    return dataclasses.replace(second, obstacle=first.obstacle, cause=first.cause)


def record_internal(
    run: Run, inputs: Sequence[Spec], device_type: str, assumptions: Assumptions = NO_ASSUMPTIONS
) -> Graph:
    """Records the package's own code, and folds no constants. Raises TracingError if it fails."""

    def attempt(facts: Facts) -> Trace:
        recorder = Recorder(torch.device(device_type), facts, assumptions, is_users_code=False)
        recorder.undo_log = UndoLog(is_ahead=False)
        return continue_recording(recorder, run, inputs)

    return with_discoveries(attempt, Facts(writes_literals=True)).require_graph()


def continue_recording(recorder: Recorder, run: Run, inputs: Sequence[Spec]) -> Trace:
    """Records `run` on further inputs, after whatever the recorder holds. May raise Discovery."""
    impurities: list[str] = []
    failure = None
    try:
        with leaving_no_mark(recorder, impurities) as log:
            tensors = recorder.placeholders(inputs)
            with recorder.watching(mark_draws=log.is_ahead or recorder.facts.steers_generator):
                recorded = recorder.finish(sites.start(run, recorder, tensors))
    except (UnsupportedCodeError, Discovery):
        raise
    except Exception as error:
        failure = error
    finally:
        for tensor in recorder.captured.values():
            # The code called backward() on a module in its closure.
            if tensor.is_leaf and isinstance(tensor.grad, FakeTensor):
                tensor.grad = None
    facts = learnt(recorder, impurities)
    if failure is not None:
        try:
            return dataclasses.replace(
                _failed(failure, facts), wants_answers=recorder.wants_answers
            )
        finally:
            del failure  # Its traceback holds this frame.
    if facts.impurity:
        return Trace(None, facts.impurity, facts=facts)
    graph = pruned(recorded, recorded.outputs)
    if graph.is_varying and any(is_outside(node.op) for node in graph.nodes):
        return Trace(None, "it calls JAX, and has sizes that depend on values", facts=facts)
    if needs_key := _keyless_draws(graph):
        raise missing_key(needs_key[0].op)
    facts |= Facts(has_idle_draws=bool(_keyless_draws(recorded)))
    outputs, captured = (*map(Spec.of, graph.outputs),), (*recorder.captured.values(),)
    assumes = any(isinstance(node.op, (Assume, AssumeShape)) for node in graph.nodes)
    return Trace(
        graph,
        outputs=outputs,
        facts=facts,
        assumptions=recorder.assumptions,
        is_provisional=recorder.is_provisional or graph.is_varying or assumes,
        shows_symbols=recorder.sizes.has_shown_symbols,
        captured=captured,
        changed=changed_paths(recorder),
        gradient_stops=_gradient_stops(recorder, recorded),
    )


def _gradient_stops(recorder: Recorder, graph: Graph) -> Hashable:
    numbers: dict[Any, int] = {value: ~i for i, value in enumerate(graph.values())}
    return tuple(
        stop if type(stop) is int else numbers.get(stop) for stop in recorder.gradient_stops
    )


def _keyless_draws(graph: Graph) -> list[Draw]:
    return [node.op for node in graph.nodes if isinstance(node.op, Draw) and node.args[0] is None]


def learnt(guard: OperatorGuard, impurities: Sequence[str]) -> Facts:
    impurity = next(iter(impurities), None)
    return guard.facts | Facts(steers_generator=guard.draws.steered, impurity=impurity)


def changed_paths(guard: OperatorGuard) -> tuple[str, ...]:
    assert guard.undo_log is not None
    return tuple(dict.fromkeys(change.path for change in guard.undo_log.changes))


def _failed(error: Exception, facts: Facts) -> Trace:
    if isinstance(error, TracingError):
        return Trace(None, str(error), facts=facts)
    failed_at = None
    if isinstance(error, DATA_DEPENDENT_ERRORS):
        obstacle = f"its control flow or a shape depends on values ({error})"
    else:
        failed_at = sites.origin_of(error)
        summary = str(error).strip().partition("\n")[0]
        obstacle = f"it needs real data ({type(error).__name__}: {summary})"
        facts |= Facts(leaves_torch=True)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
    # A trace is kept, and frames would keep the program and the whole recording.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return Trace(None, obstacle + place, error, failed_at, facts=facts)


@contextlib.contextmanager
def leaving_no_mark(guard: OperatorGuard, impurities: list[str]) -> Iterator[UndoLog]:
    """Puts the user's objects and generators back. Adds to `impurities` if the code drew."""
    log = guard.undo_log = guard.undo_log or UndoLog()
    finish_queued_work(guard.device)
    # One at a time: this borrows several process-wide settings.
    with (
        held_interrupts(),
        GLOBAL_GENERATORS,
        clean_thread_state(),
        quiet_fake_tensors(),
        uncompiled,
        _unoptimised_torchscript(),
        global_generators.kept(impurities, log.walks, is_ahead=log.is_ahead),
    ):
        try:
            log.redo()
            yield log
        finally:
            log.undo()
            drawn = (change for change in log.changes if change.node.kind is kinds.GENERATOR)
            impurities += (f"it draws from the generator {change.path}" for change in drawn)


def _unoptimised_torchscript() -> contextlib.AbstractContextManager[None]:
    """Its optimiser would fold constants into fake tensors, and keep those for later runs."""
    optimising = getattr(torch.jit, "optimized_execution", None)
    return optimising(False) if optimising else contextlib.nullcontext()
