"""Runs the user's Python on every call: the eager backend, and the fallback of the others."""

import contextlib
import functools
from collections.abc import Callable

import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing import global_generators
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.trace import Facts, with_discoveries


def plan(program: Program, reason: str, facts: Facts) -> Plan:
    return Plan("eager", reason, None, functools.partial(build, program, facts), facts)


def build(program: Program, facts: Facts, device: torch.device) -> Callable[..., Tensors]:
    has_side_effect = program.origin.options.has_side_effect
    seeds = program.origin.layout.has_key and facts.impurity == global_generators.IMPURITY
    generators = global_generators.borrowed if seeds else contextlib.nullcontext

    def attempt(operands: Tensors, facts: Facts) -> Tensors:
        # Arbitrary code can write to a tensor or keep it, in ways that nothing can see.
        copies = [operand.clone() for operand in operands]
        guard = OperatorGuard(device, facts, has_side_effect)
        guard.adopt(copies)
        guard.seeds_global_generators = seeds
        with generators(), guard.watching(mark_draws=facts.steers_generator):
            results = program(guard, copies)
        return [_settled(result, guard) for result in results]

    def run(*operands: torch.Tensor) -> Tensors:
        with clean_thread_state(), forbid_jax(), uncompiled:
            return with_discoveries(functools.partial(attempt, operands), facts)

    return run


def _settled(result: torch.Tensor, guard: OperatorGuard) -> torch.Tensor:
    """Applies lazy conjugation, which DLPack drops, and copies a result that is a weight."""
    result = result.detach().resolve_conj().resolve_neg()
    return result if guard.owns(result) else result.clone()
