"""Asks the real kernel, where torch's fake one cannot be trusted.

A fake kernel may get the strides of a result wrong if an operand is not row-major, and code that
calls `contiguous` or `reshape` then takes a view for a copy. It may also accept what the real one
rejects. So the real one runs on zeros, once for each layout of its operands.
"""

import math
import warnings
from typing import Any

import torch

from jaxtorch_prim._compat.torch_fakes import fake_device
from jaxtorch_prim._compat.torch_modes import call_from_mode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import GROUPED_MM, OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing import host_checks

# A larger operand is left to the fake kernel, since tracing must not need a whole run's memory.
_MOST_ELEMENTS = 1 << 26


def lacks_fake(op: object, args: Any) -> bool:
    """Whether this call has no working fake kernel, and a result whose shape ignores values."""
    # Mixture-of-experts layers call it in any precision.
    return op is GROUPED_MM and args[0].dtype != torch.bfloat16


def probed(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the real result on zeros that are laid out as these fake tensors are."""

    def stand_in(fake: torch.Tensor) -> torch.Tensor:
        real = _laid_out_as(fake)
        # With offsets of zero, that kernel touches none of its large operands' pages.
        if op is not GROUPED_MM or not real.is_floating_point():
            real.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return real

    check_zeros(op, args, kwargs)
    with no_dispatch_modes(), warnings.catch_warnings(action="ignore"):
        return call_from_mode(op, *map_leaves(stand_in, (args, kwargs), torch.Tensor))


def check_zeros(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises if these fake tensors are on a GPU, and its kernel would assert on zeros there."""

    def on_host(fake: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), dtype=fake.dtype, device="cpu").expand(fake.shape)

    tensors = leaves((args, kwargs), torch.Tensor)
    if any(fake_device(tensor).type == "cuda" for tensor in tensors):
        with no_dispatch_modes():
            host_checks.check_values(op, *map_leaves(on_host, (args, kwargs), torch.Tensor))


def measured(op: OpOverload, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    """Returns fake tensors that are laid out as the real kernel's results."""
    # Some kernels return their workspace only in grad mode.
    with torch.enable_grad():
        real = probed(op, args, kwargs)
    with fake_mode:
        return map_leaves(_laid_out_as, real, torch.Tensor)


def _laid_out_as(like: torch.Tensor) -> torch.Tensor:
    device = fake_device(like)
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def raise_if_rejected(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises the real kernel's error for dtypes, numbers or shapes that it does not take."""
    tensors = leaves((args, kwargs), torch.Tensor)
    if _can_probe(op, tensors) and _looks_wrong(op, args, tensors):
        probed(op, args, kwargs)


def _looks_wrong(op: OpOverload, args: Any, tensors: list[torch.Tensor]) -> bool:
    inexact = {t.dtype for t in tensors if t.is_floating_point() or t.is_complex()}
    if op in table.MATRIX_PRODUCTS or op in table.CONVOLUTIONS:
        return len({tensor.dtype for tensor in tensors}) > 1
    if torch.float16 in inexact and any(65504 < abs(x) < math.inf for x in leaves(args, float)):
        return True
    if torch.Tag.pointwise not in op.tags:
        return len({dtype.to_real() for dtype in inexact}) > 1 and op not in table.MIXES_DTYPES
    is_in_place = operator(op).name.endswith("_")
    return is_in_place and torch.broadcast_shapes(*(t.shape for t in tensors)) != args[0].shape


def true_strides(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
    """Returns the real strides of each tensor in a fake result. Empty where there is no doubt."""
    tensors = leaves((args, kwargs), torch.Tensor)
    if op in table.RESHAPES:
        return _view_strides(op, args, result)
    if op.is_view or op in table.KNOWN_STRIDES:
        return []
    if all(map(_is_row_major, tensors)) or all(t.ndim < 2 for t in leaves(result, torch.Tensor)):
        return []
    if not _can_probe(op, tensors, result):
        return []
    try:
        reals = leaves(probed(op, args, kwargs), torch.Tensor)
    except Exception:  # It does not take zeros.
        return []
    if [real.shape for real in reals] != [fake.shape for fake in leaves(result, torch.Tensor)]:
        return []
    return [real.stride() for real in reals]


def _view_strides(op: OpOverload, args: Any, result: torch.Tensor) -> list[Any]:
    """A fake view may give an axis of size 1 another stride, which some kernels read."""
    if 1 not in result.shape or _is_row_major(args[0]):
        return []
    with no_dispatch_modes():
        base = torch.empty_strided(args[0].shape, args[0].stride(), device="meta")
        return [op(base, *args[1:]).stride()]


def _is_row_major(tensor: torch.Tensor) -> bool:
    """Unlike `is_contiguous`, it counts the strides of axes of size 1, as some kernels do."""
    return all(step == math.prod(tensor.shape[i + 1 :]) for i, step in enumerate(tensor.stride()))


def _can_probe(op: OpOverload, operands: list[torch.Tensor], result: Any = None) -> bool:
    """Whether a run on zeros is cheap and safe. A kernel trusts its workspace and its pivots."""
    dtypes = {tensor.dtype for tensor in operands}
    may_be_trusted = len(dtypes) > 1 and not dtypes.isdisjoint((torch.uint8, torch.int32))
    if op.namespace != "aten" or (may_be_trusted and torch.Tag.pointwise not in op.tags):
        return False
    return all(t.numel() <= _MOST_ELEMENTS for t in leaves((operands, result), torch.Tensor))
