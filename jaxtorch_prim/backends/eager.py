"""Runs the user's Python on every call: the eager backend, and the fallback of the others."""

import contextlib
import functools
import itertools
from collections.abc import Callable

import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim._compat.torch_tensors import (
    FakeTensor,
    holds_own_memory,
    is_refused_address,
    state_reader,
    storage_id,
)
from jaxtorch_prim.guard import global_generators
from jaxtorch_prim.guard.facts import Discovery, Facts, with_discoveries
from jaxtorch_prim.guard.operator_guard import BackwardReport, OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched, may_run_unwatched
from jaxtorch_prim.ir.draws import finish_queued_work
from jaxtorch_prim.programs.call import Call, UnseenChange
from jaxtorch_prim.programs.origin import CallLayout
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.recording import Run

_MOST_COMPARED, _MOST_COMPARED_BYTES = 16, 1 << 20
# Once a call has discovered one of these facts, later calls start with it.
_REMEMBERED = "has_unusual_tape", "defeats_torch_vmap", "has_single_use_tape", "uses_own_jvp"


def plan(program: Program, reason: str, facts: Facts) -> Plan:
    return Plan("eager", reason, None, functools.partial(build, program, facts), facts)


def build(program: Program, facts: Facts, device: torch.device) -> Callable[..., Tensors]:
    root, origin = program.root, program.origin
    assert isinstance(root, Call)
    runner = Runner(facts, device, origin.layout, root.code.captured_tensors())
    runner.has_side_effect = origin.options.has_side_effect
    runner.stays_watched |= runner.has_side_effect
    runner.borrowed_count = len(program.copied_inputs)
    return functools.partial(runner.run, program)


class Runner:
    """Watches every operator until a call has succeeded. Later calls are checked at their end."""

    def __init__(
        self,
        facts: Facts,
        device: torch.device,
        layout: CallLayout,
        captured: Tensors | None,
    ) -> None:
        """No call may write to the `captured` tensors. None means those of the first call."""
        self._facts, self._device, self._captured = facts, device, captured
        self._seeds = layout.has_key and facts.impurity == global_generators.IMPURITY
        self.stays_watched = self._seeds
        self.has_side_effect = self._is_direct = self._is_proven = False
        # So many of the first operands are copied by the code that binds them into its module.
        self.borrowed_count = 0
        self._backward = BackwardReport()

    @classmethod
    def for_direct_calls(
        cls,
        facts: Facts,
        device: torch.device,
        layout: CallLayout,
        captured: Tensors | None,
    ) -> "Runner":
        runner = cls(facts, device, layout, captured)
        runner._is_direct, runner.borrowed_count = True, layout.weight_count
        return runner

    def run(self, program: Run, *operands: torch.Tensor) -> Tensors:
        attempt = functools.partial(self._attempt, program, operands)
        with clean_thread_state(), forbid_jax(), uncompiled:
            while True:
                try:
                    return with_discoveries(attempt, self._facts)
                except UnseenChange as unseen:
                    assert unseen.program is not None
                    unseen.check(unseen.program)

    def _attempt(self, program: Run, operands: Tensors, facts: Facts) -> Tensors:
        if facts is not self._facts:
            self._facts |= Facts(**{name: getattr(facts, name) for name in _REMEMBERED})
        is_safe = self._is_proven and may_run_unwatched(facts)
        try:
            return (self._unwatched if is_safe else self._watched)(program, operands, facts)
        except RuntimeError as error:
            if not self._is_direct or facts.takes_addresses or not is_refused_address(error):
                raise
        # It may be about to write, so it starts again watched, and on copies.
        self._is_proven = False
        raise Discovery(Facts(takes_addresses=True))

    def _watched(self, program: Run, operands: Tensors, facts: Facts) -> Tensors:
        guard = OperatorGuard(self._device, facts, self.has_side_effect)
        is_first = not (self._is_proven or self.stays_watched)
        # No trial has gone before a direct call, so the first one does a trial's checks.
        is_trial = guard.compares_weights = self._is_direct and is_first
        guard.is_direct = guard.borrows_inputs = self._is_direct
        guard.seeds_global_generators = self._seeds
        # Arbitrary code can write to a tensor or keep it, in ways that nothing can see.
        count = self.borrowed_count if self._is_direct else 0
        copies = [operand.clone() for operand in operands[count:]]
        guard.adopt(copies)
        generators = global_generators.borrowed if self._seeds else contextlib.nullcontext
        marks_draws = facts.steers_generator or is_trial
        if self._seeds or marks_draws:  # Either holds the generators' lock throughout.
            finish_queued_work(self._device)
        with generators(), guard.watching(mark_draws=marks_draws):
            results = program(guard, [*operands[:count], *copies])
        self._backward = self._backward.lasting(guard.backward)
        if is_first:
            self._stop_watching(guard)
        return [_settled(result, not guard.owns(result)) for result in results]

    def _stop_watching(self, guard: OperatorGuard) -> None:
        facts = guard.facts | Facts(steers_generator=guard.draws.steered)
        captured = [*guard.captured.values()] if self._captured is None else self._captured
        self._read_captured = state_reader(captured)
        self._captured_storages = set(map(storage_id, captured))
        # A write through `.data` does not increase the version counter, so we compare values too.
        self._compared = _smallest(captured)
        self._facts = facts
        self._is_proven = may_run_unwatched(facts)
        self.stays_watched = not self._is_proven

    def _unwatched(self, program: Run, operands: Tensors, facts: Facts) -> Tensors:
        count = self.borrowed_count
        inputs = [*operands[:count], *[operand.clone() for operand in operands[count:]]]
        guard = Unwatched(self._device, facts, count > 0, self._backward)
        guard.is_direct = self._is_direct
        before, values = self._read_captured(), [t.clone() for t in self._compared]
        results = guard.run(program, inputs)
        is_changed = self._read_captured() != before or not all(
            map(torch.equal, self._compared, values)
        )
        if is_changed or any(isinstance(result, FakeTensor) for result in results):
            raise guard.give_up()
        lent, captured = guard.loan.storages if guard.loan else (), self._captured_storages
        settled = [_settled(t, (i := storage_id(t)) in captured or i in lent) for t in results]
        guard.end_loan()
        return settled


def _smallest(tensors: Tensors) -> Tensors:
    """Returns those that are cheap to copy and compare in every call."""
    plain = (t for t in tensors if holds_own_memory(t) and t.is_cpu and not t.is_nested)
    ordered = sorted(plain, key=lambda tensor: tensor.nbytes)[:_MOST_COMPARED]
    totals = itertools.accumulate(tensor.nbytes for tensor in ordered)
    return [
        t.detach()
        for t, total in zip(ordered, totals, strict=True)
        if total <= _MOST_COMPARED_BYTES
    ]


def _settled(result: torch.Tensor, is_shared: bool) -> torch.Tensor:
    """Applies lazy conjugation, which DLPack drops, and copies a result that is a weight."""
    result = result.detach() if result.requires_grad else result
    if result.is_conj() or result.is_neg():
        return result.resolve_conj().resolve_neg()
    return result.clone() if is_shared else result
