"""A graph's own copies of literals. Equal large ones, as each layer's mask, share their memory."""

import weakref
from collections.abc import Hashable

import torch

from jaxtorch_prim.ir.graph import contents_digest
from jaxtorch_prim.ir.layouts import restrided

_LEAST_SHARED_BYTES = 64 << 10

_memories: "weakref.WeakValueDictionary[Hashable, torch.Tensor]" = weakref.WeakValueDictionary()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor with the same values and strides, which nothing may write to."""
    # In the order of its memory, so that a mask and its transpose are equal.
    ordered = tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
    if tensor.nbytes < _LEAST_SHARED_BYTES or not ordered.is_contiguous():
        # `clone` closes gaps between rows, and CUDA's attention needs those of its mask.
        return restrided(tensor.clone(), tensor.stride())
    key = tensor.dtype, tensor.device, contents_digest(ordered)
    memory = _memories.setdefault(key, ordered.flatten().clone())
    made = memory.as_strided(tensor.shape, tensor.stride()).detach()
    vars(made)["memory"] = memory
    return made
