"""Chooses the kernel for a matrix product on the CPU, where the BLAS is not always the best."""

from pathlib import Path
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload

aten = torch.ops.aten

# In multiplications. Up to the first, a fused loop is done before a call to the BLAS has begun.
# From the second, oneDNN's time to set up no longer counts.
_TINY, _LARGE = 2**15, 2**21

ONEDNN_LINEAR = "jaxtorch_prim::linear"


def define_operator() -> None:
    """Inductor's own form of oneDNN's operator copies a transposed weight, which is needless."""
    torch.library.define(ONEDNN_LINEAR, "(Tensor x, Tensor weight, Tensor[] bias) -> Tensor")
    torch.library.register_fake(ONEDNN_LINEAR, lambda x, w, _: x.new_empty(len(x), len(w)))


def onednn_call(operands: list[str], result: str) -> list[str]:
    x, weight, *bias = operands
    biases = f"std::array<AtenTensorHandle, 1>{{{bias[0]}}}.data()" if bias else "nullptr"
    call = f'{x}, {weight}, {biases}, "none", nullptr, 0, nullptr, &{result}_handle'
    return [
        f"AtenTensorHandle {result}_handle;",
        f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cpu__linear_pointwise({call}));",
        f"RAIIAtenTensorHandle {result}({result}_handle);",
    ]


def product(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The operator's result, or None if it is no product or is best left as it is."""
    if op not in (aten.mm.default, aten.addmm.default, aten.bmm.default) or kwargs:
        return None
    *addends, left, right = args
    if not left.is_cpu or left.dtype not in (torch.float32, torch.float64):
        return None
    if 0 < left.numel() * right.shape[-1] <= _TINY:
        return sum(addends, (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2))
    return _by_onednn(left, right, addends) if is_from_onednn(args) else None


def is_from_onednn(args: Any) -> bool:
    *_, left, right = args
    is_large = left.numel() * right.shape[-1] >= _LARGE and min(*left.shape, *right.shape) >= 8
    return is_large and left.ndim == 2 and left.dtype == torch.float32 and _mkl_is_held_back()


def _by_onednn(
    left: torch.Tensor, right: torch.Tensor, addends: list[torch.Tensor]
) -> torch.Tensor:
    """It wants a row-major left operand, and takes the right one in either order."""
    if not left.is_contiguous() and (right.T.is_contiguous() or right.numel() < left.numel()):
        return sum(addends, _linear(right.T, left, []).T)
    if addends and addends[0].shape == right.shape[1:]:
        return _linear(left, right.T, [addends[0].contiguous()])
    return sum(addends, _linear(left, right.T, []))


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: list[torch.Tensor]) -> torch.Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.jaxtorch_prim.linear(x.contiguous(), weight, bias)


def _mkl_is_held_back() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )
