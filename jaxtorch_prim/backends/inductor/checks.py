"""Where Inductor's versions of PyTorch's kernels differ from them, mostly in raising no error.

A check only has to notice a fault. PyTorch's own kernels then run the call again, and raise.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node
from jaxtorch_prim.ir.layouts import overlaps_itself
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.tracing.quirks.probing import lacks_fake

AddCheck = Callable[[torch.Tensor], None]

_APPROXIMATE_ERF = (torch.float16, torch.bfloat16, torch.float32)
_PAST_ANY_END = 2**31 - 1


def checked(op: OpOverload, args: Any, kwargs: dict[str, Any], require: AddCheck) -> Any:
    """Calls the operator. `require` is given what must be true."""
    info = operator(op)
    if info.name == "_assert_async":
        return require(args[0] != 0)
    if info.name == "_linalg_check_errors":
        return require(args[0] == 0)
    if info.name == "erf" and args[0].is_cpu and args[0].dtype in _APPROXIMATE_ERF:
        return _erf(args[0].float()).to(args[0].dtype)
    if info.name == "_unsafe_masked_index" and args[0].numel():
        # Inductor neither clamps an index nor counts it from the end, and reads outside the tensor.
        pairs = zip(args[2], args[0].shape, strict=False)
        args = *args[:2], [_clamped(index, size) for index, size in pairs], *args[3:]
    if _updates_a_copy(op) and torch.is_tensor(args[0]) and overlaps_itself(args[0]):
        # Inductor would skip the copy, and write all rows of a broadcast to one place.
        args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
    if op in table.NO_NEGATIVE_INDEX:
        # Inductor would count it from the end.
        args = _with_strict_index(op, args, kwargs, require)
    # A GPU reports the rest by stopping the device, or not at all.
    elif info.name == "binary_cross_entropy" and args[0].is_cpu:
        for probabilities in args[:2]:
            require((probabilities >= 0) & (probabilities <= 1))
    elif op in table.DIVISIONS:
        result = op(*args, **kwargs)
        is_integer = not (result.is_floating_point() or result.is_complex())
        return (
            _divided(op, args, kwargs, result, require) if is_integer and result.is_cpu else result
        )
    return op(*args, **kwargs)


def is_compiled_wrongly(node: Node) -> bool:
    """Whether Inductor's version of it can fail, or give other values than PyTorch's kernel."""
    if not isinstance(node.op, OpOverload):
        return False
    if lacks_fake(node.op, node.args):
        return True
    info = operator(node.op)
    rounding = info.argument("rounding_mode", node.args, node.kwargs)
    if info.name.removesuffix("_") in ("floor_divide", "remainder") or rounding == "floor":
        # Inductor floors the rounded quotient, so that 1 // 0.1 is 10 and 1e8 % 3.3 is 0.
        return node.result.dtype.is_floating_point
    if info.name == "polygamma_":
        # Torch cannot find its pure form, which takes the arguments in the other order.
        return True
    if info.name == "linalg_lu_solve":
        # Its kernel is misled by the stride of an axis of size 1, which Inductor takes as free.
        return 1 in node.args[0].shape[:-2]
    if info.name in ("avg_pool2d_backward", "avg_pool3d_backward"):
        # It divides a window that overhangs the padding by its full size.
        return bool(info.argument("ceil_mode", node.args, node.kwargs))
    if node.op not in table.UPSAMPLING:
        return False
    # The two disagree on scale factors that the sizes do not imply, and on uneven steps.
    sizes = [value.shape[2:] for value in (node.args[0], node.result)]
    before, after = sizes if node.op in table.UPSAMPLING_FORWARD else sizes[::-1]
    scales = [info.argument(n, node.args, node.kwargs) for n in info.positions if "scales" in n]
    is_implied = all(
        scale is None or scale * old == new
        for scale, old, new in zip(scales, before, after, strict=False)
    )
    is_even = all(max(pair) % min(pair) == 0 for pair in zip(before, after, strict=True))
    return not is_implied or (node.op in table.NEAREST_UPSAMPLING and not is_even)


def _updates_a_copy(op: OpOverload) -> bool:
    """Whether its result is its first argument, with some elements replaced."""
    info = operator(op)
    if op.is_view or torch.Tag.pointwise in op.tags or info.positions.get("self") != 0:
        return False
    has_twin = info.overload_of(f"{info.name}_") is not None
    return has_twin or op in table.VIEW_SCATTERS or op in table.INDEX_PUTS


def _erf(x: torch.Tensor) -> torch.Tensor:
    """The vector version has a small absolute error, which near zero is the whole value."""
    square = x * x
    series = 1 + square * (-1 / 3 + square * (1 / 10 + square * (-1 / 42 + square / 216)))
    return torch.where(x.abs() < 0.25, 2 / math.sqrt(math.pi) * x * series, x.erf())


def _clamped(index: torch.Tensor | None, size: int) -> torch.Tensor | None:
    """The nearest valid index, counted from the start. None stands for a whole axis."""
    if index is None:
        return None
    index = index.clamp(-size, size - 1)
    return torch.where(index < 0, index + size, index)


def _with_strict_index(op: OpOverload, args: Any, kwargs: dict[str, Any], require: AddCheck) -> Any:
    info = operator(op)
    position = info.positions[table.NO_NEGATIVE_INDEX.get(op)]
    index = args[position]
    is_allowed = index >= 0
    if "ignore_index" in info.positions:
        is_allowed = is_allowed | (index == info.argument("ignore_index", args, kwargs))
    # Inductor checks no upper bound for these.
    sizes = info.argument("output_size", args, kwargs) or [
        info.argument("num_weights", args, kwargs)
    ]
    if sizes != [None]:
        is_allowed = is_allowed & (index < math.prod(sizes))
    if index.is_cpu:
        require(is_allowed)
        index = index.where(is_allowed, 0)
    else:
        # So that the kernel's own assertion fails, as PyTorch's does, with no wait for the device.
        index = index.where(is_allowed, _PAST_ANY_END)
    return *args[:position], index, *args[position + 1 :]


def _divided(
    op: OpOverload, args: Any, kwargs: dict[str, Any], like: torch.Tensor, require: AddCheck
) -> torch.Tensor:
    """The processor traps on a zero divisor, and on the least integer over -1."""
    dividend, divisor, *rest = args
    if not isinstance(divisor, torch.Tensor):
        if 0 < divisor <= torch.iinfo(like.dtype).max:
            return like
        divisor = like.new_full((), divisor, dtype=torch.int64)
    divisor = divisor.to(like.dtype)
    require(divisor != 0)
    negates = divisor == -1 if like.dtype.is_signed else torch.zeros_like(divisor, dtype=torch.bool)
    if not isinstance(dividend, torch.Tensor):
        dividend = like.new_full((), dividend, dtype=torch.int64)
    dividend, name = dividend.to(like.dtype), operator(op).name
    result = getattr(torch, name)(
        dividend, divisor.masked_fill(negates | (divisor == 0), 1), *rest, **kwargs
    )
    return result if name in ("remainder", "fmod") else torch.where(negates, -result, result)
