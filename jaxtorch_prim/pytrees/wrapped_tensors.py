"""Tensors that are made of other tensors: sparse ones, and subclasses with `__tensor_flatten__`."""

from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.errors import DerivativeError


def is_wrapper(value: Any) -> bool:
    return hasattr(type(value), "__tensor_flatten__") and not value.is_nested


def inner_tensors(tensor: Any, names: Sequence[str]) -> list[Any]:
    inner = [getattr(tensor, name) for name in names]
    if not tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        return inner
    return [_NoDerivative.apply(type(tensor), part, tensor) for part in inner]


def wrapper(kind: Any, inner: dict[str, Any], context: Any, shape: Any, strides: Any) -> Any:
    made = kind.__tensor_unflatten__(
        {n: t.detach() for n, t in inner.items()}, context, shape, strides
    )
    tracked = [tensor for tensor in inner.values() if tensor.requires_grad]
    return _NoDerivative.apply(kind, made, *tracked) if tracked else made


class _NoDerivative(torch.autograd.Function):
    """Autograd does not see between a subclass and its parts, and would give zeros."""

    @staticmethod
    def forward(ctx: Any, kind: type, result: torch.Tensor, *sources: torch.Tensor) -> Any:
        ctx.kind = kind
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise DerivativeError(
            f"A {ctx.kind.__name__} is a tensor subclass, and has no derivative in the tensors "
            "that it is made of. Use jax.lax.stop_gradient on it, or pass plain tensors and build "
            "it in the torch code."
        )


def sparse_from_bcoo(values: Any, indices: Any, shape: Sequence[int]) -> torch.Tensor:
    """Returns a coalesced COO tensor. JAX's batch axes become sparse axes."""
    batch_count, (count, sparse_count) = indices.dim() - 2, indices.shape[-2:]
    batch, dense = shape[:batch_count], shape[batch_count + sparse_count :]
    grid = [torch.arange(size, device=indices.device) for size in (*batch, count)]
    leading = torch.stack(torch.meshgrid(grid, indexing="ij"), -1)[..., :-1]
    indices = torch.cat([leading, indices.long().expand(*batch, -1, -1)], -1).flatten(0, -2)
    values = values.expand(*batch, count, *dense).flatten(0, batch_count)
    # JAX pads with indices that are out of range, and lets negative ones count from the end.
    sizes = indices.new_tensor(shape[: batch_count + sparse_count])
    kept = ((indices < sizes) & (indices >= -sizes)).all(1)
    indices = (indices[kept] % sizes).T
    tensor = torch.sparse_coo_tensor(indices, values[kept], [*shape], check_invariants=False)
    return tensor.coalesce()


def sparse_from_bcsr(values: Any, columns: Any, starts: Any, shape: Sequence[int]) -> torch.Tensor:
    """Returns a CSR tensor. With batch axes it is COO, since torch's batches must be as full."""
    positions = torch.arange(columns.shape[-1], device=starts.device).expand(*starts.shape[:-1], -1)
    rows = torch.searchsorted(starts.long().contiguous(), positions.contiguous(), right=True) - 1
    indices = torch.stack(torch.broadcast_tensors(rows, columns.long()), -1)
    tensor = sparse_from_bcoo(values, indices, shape)
    return tensor.to_sparse_csr() if starts.dim() == 1 else tensor
