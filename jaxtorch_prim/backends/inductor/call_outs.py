"""Runs the calls that compiled code leaves to Python."""

from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.inductor import handles_of, tensors_of
from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.backends.inductor.recipe import CallOut, Layout, Slot, operator_named
from jaxtorch_prim.ir.kinds import Pure
from jaxtorch_prim.ir.layouts import restrided
from jaxtorch_prim.ir.trees import map_leaves


class Rerun(Exception):
    """The compiled code cannot finish this call, so PyTorch's own kernels must take it."""


class CallOuts:
    def __init__(
        self, calls: Sequence[CallOut], opaques: Sequence[Pure], device: torch.device
    ) -> None:
        self._calls, self._device = calls, device
        self._opaques = opaques

    def __call__(self, number: int, handles: Sequence[object]) -> list[object]:
        call = self._calls[number]
        opaque = self._opaques[call.op] if isinstance(call.op, int) else None
        results: Sequence[Any]
        if opaque and opaque.node.is_foreign:
            # Copies both ways: it may keep a tensor, and compiled code uses memory again.
            copies = [tensor.clone() for tensor in tensors_of(handles)]
            with clean_thread_state(), torch.no_grad(), forbid_jax():
                results = [result.clone() for result in _with_token(opaque(*copies))]
        else:
            try:
                results = self._run_builtin(call, opaque, tensors_of(handles))
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                raise Rerun from error
        pairs = zip(results, call.results, strict=False)
        return handles_of([self._fitted(result, layout) for result, layout in pairs if layout])

    def _run_builtin(
        self, call: CallOut, opaque: Pure | None, operands: list[torch.Tensor]
    ) -> Sequence[Any]:
        if opaque:
            # A row loop over a view returns copies, so none of these is an operand's memory.
            return _with_token(opaque(*operands))
        args, kwargs = map_leaves(lambda s: operands[s.number], (call.args, call.kwargs), Slot)
        result = operator_named(str(call.op))(*args, **kwargs)
        return result if isinstance(result, (list, tuple)) else [result]

    def _fitted(self, result: torch.Tensor | None, layout: Layout) -> torch.Tensor:
        """Compiled code trusts the layout that a fake kernel promised."""
        if result is None:
            return layout.empty().zero_()
        found = tuple(result.shape), result.dtype, result.device.type
        if found != (layout.shape, layout.dtype, layout.device_type):
            raise Rerun
        # A lazy zero has no memory.
        result = result if result.data_ptr() else torch.zeros_like(result)
        return restrided(result.resolve_conj().resolve_neg(), layout.strides)


def describe(calls: Sequence[CallOut], opaques: Sequence[Pure]) -> str:
    ops = (c.op if isinstance(c.op, str) else opaques[c.op].node.overload for c in calls)
    return ", ".join(dict.fromkeys(map(str, ops)))


def _with_token(results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return results or [torch.ones((), dtype=torch.bool, device="cpu")]
