"""The random operators that run on a GPU with no wait for the host to read their key.

Torch's kernels take a seed from the host. These take the key where it is, in a Triton kernel. A key
with leading axes draws for all of those rows in one launch.

Choosing the kernel costs more than launching it. So `prepare` does that apart, and takes a graph's
Values as well as tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.kernels.toolchain import can_draw_on, noise_kernel

# For each result, the tensor to put it in, or None.
Memory = Sequence[torch.Tensor | None]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# The operators' names for the two parameters of each distribution.
_PARAMETERS = {"uniform": ("from", "to"), "normal": ("mean", "std")}


def prepare(
    op: OpOverload, number: int, key: Any, args: Any, kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    """Returns the function that makes this draw, or None to leave it to torch's kernel.

    The function takes the key and the operator's arguments, all on the current device, and
    optionally `memory`. Results that are given no memory are contiguous.
    """
    kind = table.DRAWN_ON_DEVICE.get(op)
    if kind is None or key is None or not can_draw_on(key.device):
        return None

    def argument(name: str, default: Any = None) -> Any:
        found = operator(op).argument(name, args, kwargs)
        return default if found is None else found

    like = args[0] if hasattr(args[0], "dtype") else None
    if getattr(like, "is_nested", False):
        return None
    device = torch.device(argument("device", "cpu" if like is None else like.device))
    dtype = argument("dtype", torch.get_default_dtype() if like is None else like.dtype)
    first, second = _PARAMETERS.get(kind, ("p", ""))
    a, b = float(argument(first, 0)), float(argument(second, 1))
    if device.type != key.device.type or dtype not in _FLOATS or not _is_valid(kind, a, b):
        return None
    kernel = noise_kernel(kind, dtype, key.shape[-1])
    if kernel is None:
        return None
    if kind == "dropout":
        return _dropout(kernel, number, a)
    return _fill(kernel, number, a, b, dtype, is_in_place=operator(op).name.endswith("_"))


def _is_valid(kind: str, a: float, b: float) -> bool:
    """Torch's own kernel takes the other calls, and raises where it should."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return False
    if kind == "uniform":
        return a <= b
    return b >= 0 if kind == "normal" else 0 <= a <= 1


def _dropout(kernel: Any, number: int, p: float) -> Callable[..., Any]:
    kept, scale = 1 - p, 0.0 if p == 1 else 1 / (1 - p)

    def dropout(
        key: torch.Tensor, source: torch.Tensor, *_: Any, memory: Memory = (None, None)
    ) -> tuple[torch.Tensor, torch.Tensor]:
        source = source.contiguous()
        given_out, given_mask = out, mask = memory
        if out is None or not out.is_contiguous():
            out = torch.empty_like(source)
        if mask is None or not mask.is_contiguous():
            mask = torch.empty_like(source, dtype=torch.bool)
        kernel.draw(key, number, kept, scale, out, source.data_ptr(), mask.data_ptr())
        return _delivered(out, given_out), _delivered(mask, given_mask)

    return dropout


def _fill(
    kernel: Any, number: int, a: float, b: float, dtype: torch.dtype, *, is_in_place: bool
) -> Callable[..., Any]:
    def fill(
        key: torch.Tensor, like: Any, *_: Any, memory: Memory = (None,), **options: Any
    ) -> torch.Tensor:
        """`like` is a tensor, or the shape of one row."""
        given = out = like if is_in_place else memory[0]
        if out is None or not out.is_contiguous():
            shape = like.shape if isinstance(like, torch.Tensor) else (*key.shape[:-1], *like)
            out = key.new_empty(shape, dtype=dtype)
        kernel.draw(key, number, a, b, out)
        return _delivered(out, given)

    return fill


def _delivered(drawn: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    return drawn if given is None or given is drawn else given.copy_(drawn)
