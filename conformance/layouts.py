"""Gives a subject its arguments in other layouts, inside the code that is traced."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from conformance.subjects import Subject

PLAIN = "plain"


def _permuted(tensor: torch.Tensor) -> torch.Tensor:
    order = [*reversed(range(tensor.ndim))]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim < 3:
        return tensor
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def _size_1(tensor: torch.Tensor) -> torch.Tensor:
    """A batch of one whose stride is not the usual one, as after a `reshape`."""
    if tensor.ndim < 3 or len(tensor) != 1:
        return _permuted(tensor)
    return _channels_last(tensor)[0].unsqueeze(0)


_RELAYOUTS = {"permuted": _permuted, "channels_last": _channels_last, "size_1": _size_1}
LAYOUTS = (PLAIN, *_RELAYOUTS)
# In another layout, PyTorch's own answer holds memory that was never written.
PLAIN_ONLY = (
    "resize_",
    "resize_.inplace",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
)


def relaid(subject: Subject, layout: str) -> Subject | None:
    """The new subject also returns its results' strides. None if the layout changes nothing."""
    if layout == PLAIN:
        return subject
    first = 0 if subject.module is None else len([*subject.module.parameters()])
    relayout, arguments = _RELAYOUTS[layout], subject.tensors[first:]
    if layout == "size_1" and arguments:
        batch = arguments[0].shape[:1]
        arguments = [t[:1].clone() if t.ndim > 1 and t.shape[:1] == batch else t for t in arguments]
    if all(relayout(tensor).stride() == tensor.stride() for tensor in arguments):
        return None

    def adapted(function: Any, kept: int) -> Callable[..., list[torch.Tensor]]:
        def run(*given: Any) -> list[torch.Tensor]:
            results = function(*given[:kept], *map(relayout, given[kept:]))
            return [*results, *map(_strides, results)]

        return run

    return dataclasses.replace(
        subject,
        reference=adapted(subject.reference, first),
        method=subject.method and adapted(subject.method, 1),
        tensors=[*subject.tensors[:first], *arguments],
    )


def _strides(tensor: torch.Tensor) -> torch.Tensor:
    """They decide whether `contiguous` and `reshape` copy. An axis of size 1 has no say."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    steps = [stride if size > 1 and tensor.numel() else 0 for stride, size in pairs]
    return torch.tensor(steps, dtype=torch.int32, device=tensor.device)
