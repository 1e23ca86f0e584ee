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
    state_reader,
    storage_id,
)
from jaxtorch_prim.ir.draws import finish_queued_work
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing import global_generators
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.trace import Discovery, Facts, with_discoveries
from jaxtorch_prim.tracing.unwatched import Unwatched, may_run_unwatched

_MOST_COMPARED, _MOST_COMPARED_BYTES = 16, 1 << 20


def plan(program: Program, reason: str, facts: Facts) -> Plan:
    return Plan("eager", reason, None, functools.partial(build, program, facts), facts)


def build(program: Program, facts: Facts, device: torch.device) -> Callable[..., Tensors]:
    return _Runner(program, facts, device).run


class _Runner:
    """Watches every operator until a call has succeeded. Later calls are checked at their end."""

    def __init__(self, program: Program, facts: Facts, device: torch.device) -> None:
        self._program, self._facts, self._device = program, facts, device
        self._has_side_effect = program.origin.options.has_side_effect
        self._seeds = program.origin.layout.has_key and facts.impurity == global_generators.IMPURITY
        self._stays_watched = self._has_side_effect or self._seeds or not program.is_first_order
        self._is_proven = False
        spared = set(program.copied_inputs)
        self._to_copy = [i for i in range(len(program.inputs)) if i not in spared]
        self._borrows_inputs = bool(spared)

    def run(self, *operands: torch.Tensor) -> Tensors:
        with clean_thread_state(), forbid_jax(), uncompiled:
            try:
                return self._attempt(operands, self._facts)
            except Discovery as discovery:
                facts = self._facts | discovery.facts
                self._facts |= Facts(has_unusual_tape=facts.has_unusual_tape)
            return with_discoveries(functools.partial(self._attempt, operands), facts)

    def _attempt(self, operands: Tensors, facts: Facts) -> Tensors:
        is_safe = self._is_proven and may_run_unwatched(facts)
        return (self._unwatched if is_safe else self._watched)(operands, facts)

    def _watched(self, operands: Tensors, facts: Facts) -> Tensors:
        # Arbitrary code can write to a tensor or keep it, in ways that nothing can see.
        copies = [operand.clone() for operand in operands]
        guard = OperatorGuard(self._device, facts, self._has_side_effect)
        guard.adopt(copies)
        guard.seeds_global_generators = self._seeds
        generators = global_generators.borrowed if self._seeds else contextlib.nullcontext
        if self._seeds or facts.steers_generator:  # Either holds the generators' lock throughout.
            finish_queued_work(self._device)
        with generators(), guard.watching(mark_draws=facts.steers_generator):
            results = self._program(guard, copies)
        if not (self._is_proven or self._stays_watched):
            self._stop_watching(guard.facts)
        return [_settled(result, not guard.owns(result)) for result in results]

    def _stop_watching(self, facts: Facts) -> None:
        root = self._program.root
        assert isinstance(root, Call)
        captured = root.code.captured_tensors()
        self._read_captured = state_reader(captured)
        self._captured_storages = set(map(storage_id, captured))
        names_data = root.code.mentions("data")
        self._compared = _smallest(captured) if names_data else []
        self._facts = facts | Facts(may_write_unseen=names_data)
        self._is_proven = may_run_unwatched(facts)
        self._stays_watched = not self._is_proven

    def _unwatched(self, operands: Tensors, facts: Facts) -> Tensors:
        inputs = list(operands)
        for i in self._to_copy:
            inputs[i] = inputs[i].clone()
        guard = Unwatched(self._device, facts, self._borrows_inputs)
        before, values = self._read_captured(), [t.detach().clone() for t in self._compared]
        results = guard.run(self._program, inputs)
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
    """Returns those that are cheap to copy in every call."""
    plain = (t for t in tensors if holds_own_memory(t) and not t.is_meta and not t.is_nested)
    ordered = sorted(plain, key=lambda tensor: tensor.nbytes)[:_MOST_COMPARED]
    totals = itertools.accumulate(tensor.nbytes for tensor in ordered)
    return [t for t, total in zip(ordered, totals, strict=True) if total <= _MOST_COMPARED_BYTES]


def _settled(result: torch.Tensor, is_shared: bool) -> torch.Tensor:
    """Applies lazy conjugation, which DLPack drops, and copies a result that is a weight."""
    result = result.detach() if result.requires_grad else result
    if result.is_conj() or result.is_neg():
        return result.resolve_conj().resolve_neg()
    return result.clone() if is_shared else result
