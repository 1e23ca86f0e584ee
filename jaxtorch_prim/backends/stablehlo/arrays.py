"""Torch's dtypes, tensors and numbers as JAX's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxtorch_prim.ir.graph import Value

Array = jax.Array
Struct = jax.ShapeDtypeStruct


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, jnp.dtype(dtype).name)


def struct(value: Value) -> Struct:
    return Struct(value.shape, jax_dtype(value.dtype))


def constant(tensor: torch.Tensor) -> np.ndarray:
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    raw = dense.view(-1).view(torch.uint8).numpy()
    return raw.view(jax_dtype(tensor.dtype)).reshape(tensor.shape)


def is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def opmath(dtype: Any) -> np.dtype:
    """The dtype that torch's kernels compute in."""
    is_short = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.dtype(jnp.float32 if is_short else dtype)


def convert(x: Any, dtype: Any) -> Array:
    """An array or a Python number in this dtype, by torch's rules."""
    dtype = jnp.dtype(dtype)
    x = jnp.asarray(x) if jax.export.is_symbolic_dim(x) else x
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if dtype == jnp.bool_:
        return jnp.asarray(x if x.dtype == dtype else x != 0)
    if is_complex(x) and dtype.kind != "c":
        x = x.real
    if is_inexact(x) and dtype.kind in "iu" and dtype.itemsize < 4:
        # Torch wraps around where XLA would saturate.
        x = x.astype(np.int32)
    with np.errstate(all="ignore"):
        return jax.lax.convert_element_type(x.astype(dtype), dtype)


def promoted(first: Any, second: Any) -> np.dtype:
    """Torch's common dtype, in which 0-d tensors and numbers yield to the others."""
    first, second = (
        torch.empty((1,) * min(x.ndim, 1), dtype=torch_dtype(x.dtype), device="meta")
        if isinstance(x, jax.Array)
        else x
        for x in (first, second)
    )
    return jax_dtype(torch.result_type(first, second))


def extremes(dtype: Any) -> tuple[Any, Any]:
    """The least and the greatest value of a dtype."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == jnp.bool_ else (-np.inf, np.inf)


def is_at_least(size: Any, bound: Any) -> bool:
    """False too where the sizes are symbolic, and JAX cannot tell."""
    try:
        return bool(size >= bound)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def first_position(start: Any, size: Any) -> Any:
    """Where a slice starts. A negative `start` counts from the end."""
    return start if is_at_least(start, 0) else jax.core.max_dim(start + size, 0)


def along(x: Array, dim: int) -> tuple[Array, int]:
    """The array and a nonnegative axis of it. Torch lets a 0-d tensor have one."""
    x = x if x.ndim else x[None]
    return x, dim % x.ndim


def axes(x: Array, dim: Any) -> tuple[int, ...]:
    """The axes to reduce. None given means all."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(d % x.ndim for d in dims) if x.ndim else ()


def on_axis(vector: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along one axis of an array."""
    return vector.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])
