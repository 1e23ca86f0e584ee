"""Torch's operators: their schemas, kernels and decompositions, and those with private names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from jaxtorch_prim._compat.lookup import optional, require_attributes, required

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = required("torch._ops:OpOverload")

ASSERT_ON_DEVICE = required("torch.ops:aten._assert_async.msg")
CDIST_BACKWARD = required("torch.ops:aten._cdist_backward.default")
EMBEDDING_BAG = required("torch.ops:aten._embedding_bag.default")
CONJ_VIEW = required("torch.ops:aten._conj.default")
CUDNN_FLATTEN = required("torch.ops:aten._cudnn_rnn_flatten_weight.default")
CUDNN_RNN = required("torch.ops:aten._cudnn_rnn.default")
IS_ALL_TRUE = required("torch.ops:aten._is_all_true.default")
LAZY_ZEROS = required("torch.ops:aten._efficientzerotensor.default")
NEG_VIEW = required("torch.ops:aten._neg_view.default")
PURE_BATCH_NORM = required("torch.ops:aten._native_batch_norm_legit.default")
READ_SCALAR = required("torch.ops:aten._local_scalar_dense.default")
RESHAPE_ALIAS = required("torch.ops:aten._reshape_alias.default")
TO_COPY = required("torch.ops:aten._to_copy.default")
# Without it, mixture-of-experts layers may run eagerly.
GROUPED_MM = optional("torch.ops:aten._grouped_mm.default")

require_attributes(TO_COPY, "_schema")
_decompositions = required("torch._decomp:decomposition_table")
_has_kernel = required("torch._C:_dispatch_has_kernel_for_dispatch_key")
_has_raw_kernels = optional("torch.ops:aten.add.Tensor._op") is not None
_convolution_backend = optional("torch._C:_select_conv_backend")
_onednn_linear = optional("torch.ops:mkldnn._linear_pointwise.default")
_BINDING_OWNERS = [
    optional(f"torch._C:{name}") for name in ("_VariableFunctions", "_nn", "TensorBase")
]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def kernel(op: OpOverload) -> Callable[..., Any]:
    """Returns the operator without its Python wrapper, which costs as much as a small kernel."""
    return op._op if _has_raw_kernels else op


def has_onednn_linear() -> bool:
    """It is missing from a torch that was built without oneDNN."""
    return _onednn_linear is not None and bool(torch.backends.mkldnn.enabled)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """As `F.linear`. Unlike the public `mkldnn_linear`, it does not copy a transposed weight."""
    return kernel(_onednn_linear)(x, weight, bias, "none", [], "")


def bindings(name: str) -> list[Callable[..., Any]]:
    """Returns the generated Python functions and methods of this name."""
    return [found for owner in _BINDING_OWNERS if callable(found := getattr(owner, name, None))]


def decomposition(op: OpOverload) -> Any:
    """Returns PyTorch's definition of an operator in terms of simpler ones, or None.

    It takes the operator's arguments. Those of `prims` lead back to ATen.
    """
    return getattr(op, "impl_aten", None) or _decompositions.get(op)


def has_batching_rule(op: OpOverload) -> bool:
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition")
    return any(_has_kernel(op.name(), key) for key in keys)


def uses_cudnn(*args: Any) -> bool:
    """Whether `aten.convolution` is known to give these arguments to cuDNN's plain convolution."""
    return _convolution_backend is not None and _convolution_backend(*args).name == "Cudnn"
