"""The eager backend: the user's Python runs on every call."""

from collections.abc import Callable

import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state, uncompiled
from jaxtorch_prim.programs.errors import Retry
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.program import Program, Tensors


def build(program: Program, device: torch.device) -> Callable[..., Tensors]:
    source = program.source

    def run(*operands: torch.Tensor) -> Tensors:
        with clean_thread_state(), forbid_jax(), uncompiled:
            while True:
                # Arbitrary code can write to a tensor or keep it, in ways that nothing can see.
                copies = [operand.clone() for operand in operands]
                guard = Guard(source, device)
                guard.adopt(copies)
                try:
                    with guard.watching(mark_draws=source.steers_generator):
                        results = program(guard, copies)
                except Retry:
                    continue
                return [_settled(result, guard) for result in results]

    return run


def _settled(result: torch.Tensor, guard: Guard) -> torch.Tensor:
    """With lazy conjugation applied, which DLPack drops, and apart from any weight's memory."""
    result = result.detach().resolve_conj().resolve_neg()
    return result if guard.owns(result) else result.clone()
