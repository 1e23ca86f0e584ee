"""Questions about the strides of tensors, and a copy into given strides."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from jaxtorch_prim._compat.torch_symbolic import is_always_true
from jaxtorch_prim.ir.graph import Value
from jaxtorch_prim.ir.sizes import symbols_in


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two of its elements may have one address. True too for some rare layouts."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one storage share an element."""
    origin = np.zeros(1, np.uint8)

    def addresses(tensor: torch.Tensor) -> np.ndarray:
        """Returns one for each byte. NumPy only computes with them, and reads none."""
        width = tensor.element_size()
        steps = (*(stride * width for stride in tensor.stride()), 1)
        start = as_strided(origin, (2,), (int(tensor.storage_offset()) * width,))[1:]
        return as_strided(start, (*tensor.shape, width), steps)

    return bool(np.shares_memory(addresses(a), addresses(b)))


def may_overlap(a: Value, b: Value) -> bool:
    """Like `overlap`. Views with symbolic sizes may, unless they provably never do."""
    if not symbols_in((a.layout, b.layout)):
        return overlap(a.on_meta(), b.on_meta())
    periods = a.span + b.span, *a.strides
    return a.dtype != b.dtype or not any(_take_turns(a, b, period) for period in periods)


def _take_turns(a: Value, b: Value, period: int) -> bool:
    """Whether each `period` elements hold one view's and then the other's, as rows do columns."""

    def last(view: Value) -> int:
        position = view.offset
        for size, stride in zip(view.shape, view.strides, strict=True):
            if not is_always_true(stride % period == 0):
                position += (size - 1) * stride
        return position

    return is_always_true(period > 0) and any(
        is_always_true(last(first) < second.offset)
        and is_always_true(last(second) < first.offset + period)
        for first, second in ((a, b), (b, a))
    )


def in_format_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, copied to channels-last if `like` is. Autograd and `torch.vmap` follow it."""
    if like.ndim not in (4, 5) or like.layout != torch.strided:
        return tensor
    # By strides, since `is_contiguous` cannot tell the formats of a 1x1 kernel apart. Torch can.
    shape, strides = like.shape, like.stride()
    order = sorted(range(like.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1))
    if order != [0, *range(2, like.ndim), 1] or tensor.stride() == strides:
        return tensor
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def in_memory_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, copied unless it is dense with its axes in this order, from the slowest."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(*order).contiguous().permute(inverse)


def restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor with these strides, copied if it has others."""
    if tensor.stride() == strides:
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    # A broadcast axis holds one element, and may be written only once.
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[once] = tensor[once]
    return result
