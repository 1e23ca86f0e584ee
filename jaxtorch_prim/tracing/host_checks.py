"""Keeps a run on made-up values from failing an assertion on the GPU.

A CPU kernel raises an exception for an index that is out of range, or for a probability that is
negative. A CUDA kernel fails an assertion instead, and the process can then never use the GPU
again, not even through JAX. Made-up values are often wrong in just these ways.

So each operator first runs on the CPU, on copies of its operands. Only those that are known to take
any values are spared. An operator that is missing from that list costs time, and never the GPU.
"""

import contextlib
import warnings
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import Observer, call_from_mode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.trees import leaves, map_leaves

_HOST = torch.device("cpu")
_CUDA_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CUDA)
_TAGS_OF_SAFE_OPERATORS = torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.inplace_view


def checked_on_host(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Inside it, an operator on the GPU raises for its operands' values as it would on the CPU."""
    return _HostChecks() if device.type == "cuda" else contextlib.nullcontext()


class _HostChecks(Observer):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(leaves((args, kwargs), torch.Tensor))
        if not isinstance(op, OpOverload) or not any(tensor.is_cuda for tensor in tensors):
            return call_from_mode(op, args, kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass's own operators on its inner tensors come here.
        if op.namespace == "aten":
            check_values(op, args, kwargs)
        elif all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors):
            # A custom operator may have side effects, so we check the operators that it calls.
            with self:
                return call_from_mode(op.redispatch, (_CUDA_KERNEL, *args), kwargs)
        return call_from_mode(op, args, kwargs)


def _takes_any_values(op: OpOverload) -> bool:
    """Whether the operator's CUDA kernel is known to have no assertion about values."""
    has_safe_tag = any(tag in op.tags for tag in _TAGS_OF_SAFE_OPERATORS)
    return has_safe_tag or op.is_view or op in table.TAKES_ANY_VALUES


def check_values(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises what an ATen operator's CPU kernel does, if it has one. It changes no operand."""
    if _takes_any_values(op):
        return
    with (
        no_dispatch_modes(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            call_from_mode(op, *_on_host((args, kwargs), widens=False))
        except RuntimeError:
            # Some CPU kernels lack the narrow floats that CUDA's have. A bad value fails again.
            with contextlib.suppress(NotImplementedError):
                call_from_mode(op, *_on_host((args, kwargs), widens=True))


def _on_host(arguments: Any, *, widens: bool) -> Any:
    def moved(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(_HOST, moved(item.dtype), copy=True)
        if isinstance(item, torch.dtype):
            is_narrow = item.is_floating_point and item.itemsize < 4
            return torch.float32 if widens and is_narrow else item
        return torch.Generator() if isinstance(item, torch.Generator) else _HOST

    kinds: Any = torch.Tensor, torch.dtype, torch.Generator, torch.device
    return map_leaves(moved, arguments, kinds)
