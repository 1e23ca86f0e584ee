"""Finds the outcome of a view or a pointwise operator from its real kernel.

Their fake kernels are Python, and take a millisecond. A view needs no values, so its own kernel
runs on the meta device. A pointwise kernel runs on a miniature of each operand, in which every axis
has at most two elements and the strides keep their order.
"""

import math
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import call_from_mode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.tracing.traced_tensors import Outcome, Result, TensorType, TracedTensor


def outcome(op: Any, args: Any, kwargs: dict[str, Any]) -> Outcome | None:
    """Returns None for any other call, and for one that fails. Its fake kernel then decides."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    types = [tensor.tensor_type for tensor in leaves((args, kwargs), TracedTensor)]
    if not types or any(like.is_conj or like.is_neg or like.is_zero for like in types):
        return None
    is_pointwise = torch.Tag.pointwise in op.tags and not operator(op).written(args, kwargs)
    try:
        with no_dispatch_modes():
            if op in table.PLAIN_VIEWS:
                return _view(op, args, kwargs, types[0])
            if is_pointwise and all(like.device.type == "cpu" for like in types):
                return _pointwise(op, args, kwargs, types)
    except (RuntimeError, IndexError, TypeError, ValueError):
        pass
    return None


def _view(op: OpOverload, args: Any, kwargs: dict[str, Any], like: TensorType) -> Outcome:
    whole = torch.empty(like.storage_bytes // like.dtype.itemsize, dtype=like.dtype, device="meta")
    source = whole.as_strided(like.shape, like.strides, like.offset)

    def noted(view: torch.Tensor) -> Result:
        layout = tuple(view.shape), view.stride(), view.storage_offset(), like.storage_bytes
        return Result(like.laid_out(*layout), 0)

    return Outcome(map_leaves(noted, op(source, *args[1:], **kwargs), torch.Tensor), {})


def _pointwise(op: OpOverload, args: Any, kwargs: Any, types: list[TensorType]) -> Outcome | None:
    shape, miniatures = _broadcast([like.shape for like in types]), []
    if shape is None or 0 in shape:
        return None
    for like in types:
        small = [min(size, 2) for size in like.shape]
        strides = _rescaled(like.shape, like.strides, small)
        if _rescaled(small, strides, like.shape) != like.strides:
            return None  # It has gaps.
        ones = torch.ones(math.prod(small), dtype=like.dtype, device="cpu")
        miniatures.append(ones.as_strided(small, strides))
    result = call_from_mode(op, *with_leaves((args, kwargs), miniatures, TracedTensor))
    if not isinstance(result, torch.Tensor) or result.shape != tuple(min(n, 2) for n in shape):
        return None
    # Some hand an operand back, as `conj_physical` does with a real one.
    if any(result.data_ptr() == operand.data_ptr() for operand in miniatures):
        return None
    strides = _rescaled(result.shape, result.stride(), shape)
    return Outcome(Result(TensorType.new(shape, result.dtype, types[0].device, strides), None), {})


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(axis) - {1} for axis in axes]
    return None if any(len(s) > 1 for s in sizes) else tuple(max(s, default=1) for s in sizes)


def _rescaled(shape: Any, strides: Any, new_shape: Any) -> tuple[int, ...]:
    """Returns the strides of a dense tensor of the new shape, whose axes lie in the same order."""
    axes = [
        (step, new) for size, step, new in zip(shape, strides, new_shape, strict=True) if size > 1
    ]
    return tuple(
        stride and math.prod(new for step, new in axes if 0 < step < stride) for stride in strides
    )
