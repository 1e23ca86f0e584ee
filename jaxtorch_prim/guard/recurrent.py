"""Calls cuDNN's recurrent kernel in a way that can be traced and differentiated.

`torch.lstm` and its like compare the weights' addresses, keep their dropout state to themselves,
and save nothing for a backward pass in evaluation mode.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import CUDNN_FLATTEN, CUDNN_RNN

# In the order of cuDNN's numbers for them.
CELLS = "rnn_relu", "rnn_tanh", "lstm", "gru"
_NUMBERS = {getattr(torch, name): number for number, name in enumerate(CELLS)}


def starts_cudnn_layer(op: Any, args: Any) -> bool:
    """Whether this may be how those functions begin: with a view of the weights' whole storage."""
    return op is torch.ops.aten.set_.source_Storage and args[0].is_cuda


class PlainCudnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_layer = any(func is known for known in _NUMBERS) and len(args) == 9
        if is_layer and args[0].is_cuda and args[0].numel() and torch.backends.cudnn.enabled:
            return _layers(_NUMBERS[func], *args)
        return func(*args, **kwargs or {})


def _layers(cell: int, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(rest[2], bool):
        *rest_unpacked, batch_first = rest
        sizes, rest = [], tuple(rest_unpacked)
    else:
        sizes, batch_first, rest = rest[0].tolist(), False, rest[1:]
    state, weights, _, count, dropout, train, is_two_way = rest
    states = [state] if isinstance(state, torch.Tensor) else list(state)
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        x, states, weights = x.half(), [t.half() for t in states], [t.half() for t in weights]
    directions = 1 + is_two_way
    stride = len(weights) // (count * directions)
    hidden = states[-1].shape[-1]
    projected = states[0].shape[-1] if states[0].shape[-1] != hidden else 0
    saves = train or (
        torch.is_grad_enabled() and any(t.requires_grad for t in (x, *states, *weights))
    )
    # Dropout goes between the layers, so with it each layer is a call of its own.
    depth, ends = 1 if train and dropout else count, []
    for first in range(0, count * directions, depth * directions):
        last = first + depth * directions
        own = weights[first * stride : last * stride]
        h, c, *_ = *(t[first:last].contiguous() for t in states), None
        x = torch.dropout(x, dropout, train) if first else x
        shape = cell, hidden, projected, depth, batch_first
        flat = _flattened(own, (stride, x.shape[-1], *shape, is_two_way))
        with torch.autocast("cuda", enabled=False):
            x, *end, _, _ = CUDNN_RNN(
                x, own, stride, flat, h, c, *shape, 0.0, saves, is_two_way, sizes, None
            )
        ends.append(end[: len(states)])
    return x, *(torch.cat(end) if end[1:] else end[0] for end in zip(*ends, strict=True))


def _flattened(weights: Sequence[torch.Tensor], network: tuple[Any, ...]) -> torch.Tensor:
    """Returns the weights in the one buffer that cuDNN reads."""
    shapes, like = tuple(tuple(weight.shape) for weight in weights), weights[0].detach()
    offsets, size = _places(shapes, like.dtype, like.device, network)
    parts, end = [], 0
    for offset, position in sorted((offset, i) for i, offset in enumerate(offsets)):
        parts += [like.new_zeros(offset - end)] if offset > end else []
        parts.append(weights[position].detach().reshape(-1))
        end = offset + parts[-1].numel()
    return torch.cat([*parts, like.new_zeros(size - end)] if size > end else parts)


@functools.cache
def _places(
    shapes: tuple[Any, ...], dtype: torch.dtype, device: torch.device, network: tuple[Any, ...]
) -> tuple[list[int], int]:
    """Asks cuDNN where each weight goes, and for the size of the buffer."""
    with no_dispatch_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False):
        weights = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        flat = CUDNN_FLATTEN(weights, *network)
        return [int(weight.storage_offset()) for weight in weights], flat.numel()
