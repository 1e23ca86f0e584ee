"""Checks the arrays that go into a call, and makes JAX operands of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxtorch_prim._compat.jax_internals import CONCRETE_TYPES
from jaxtorch_prim.errors import IntegerOverflowError, InvalidTypeError, InvalidValueError
from jaxtorch_prim.exchange.arrays import to_jax
from jaxtorch_prim.exchange.dtypes import SHARED_DTYPES, shared_dtype_name
from jaxtorch_prim.ir.spec import Spec

MAX_RANK = 64

_ARRAY_TYPES = (jax.Array, np.ndarray, np.number, np.bool_, torch.Tensor)
# Looked up, since str() of a NumPy dtype takes microseconds.
_DTYPE_NAMES = {jnp.dtype(name): name for name in SHARED_DTYPES}


class SymbolicShape(InvalidTypeError):
    """Only a backend that is inlined takes one."""


def is_array(value: Any) -> bool:
    if type(value) in CONCRETE_TYPES:
        return True
    if isinstance(value, np.generic):
        return not isinstance(value, (np.str_, np.bytes_))
    if isinstance(value, (int, float, complex)):
        # Outside jit, JAX functions may return a scalar as a Python number that has a dtype.
        return hasattr(value, "dtype")
    return isinstance(value, _ARRAY_TYPES)


def operand(array: Any, where: Any) -> tuple[Any, Spec]:
    """`where()` names the array, for errors."""
    if isinstance(array, torch.Tensor):
        array = to_jax(array, copy=True) if array.is_cuda else copy_to_host(array, where())
    elif isinstance(array, (np.ndarray, np.generic)):
        shared_dtype_name(array.dtype, where())
        _check_fits(array, where())
    aval = jax.typeof(array)
    dtype = _DTYPE_NAMES.get(aval.dtype) or shared_dtype_name(aval.dtype, where())
    if len(aval.shape) > MAX_RANK:
        raise InvalidValueError(
            f"{where()} has {len(aval.shape)} axes, and torch allows {MAX_RANK}."
        )
    if not all(type(size) is int for size in aval.shape):
        raise SymbolicShape(
            f"{where()} has the symbolic shape {aval.shape}, but this backend traces for fixed "
            "sizes. Export with concrete shapes, or with backend='xla'."
        )
    return array, Spec(aval.shape, dtype)


def copy_to_host(tensor: torch.Tensor, where: str) -> np.ndarray:
    """A NumPy copy that JAX will take without changing any value."""
    check_has_values(tensor, where)
    host_dtype(tensor, where)
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return host_view(dense, where)


def check_has_values(tensor: torch.Tensor, where: str) -> None:
    if tensor.is_meta:
        raise InvalidValueError(
            f"{where} is on the meta device, so it has no values yet. Read weights with "
            "f.params(checkpoint=...) and f.buffers(checkpoint=...). If no checkpoint holds it, "
            "build the layer that owns it on a real device."
        )


def host_dtype(tensor: torch.Tensor, where: str) -> np.dtype:
    """Raises if JAX cannot take such a tensor."""
    name = shared_dtype_name(tensor.dtype, where)
    if tensor.layout != torch.strided:
        raise InvalidTypeError(
            f"{where} is a sparse tensor, which JAX cannot take. Use .to_dense()."
        )
    dtype = jnp.dtype(name)
    if jnp.issubdtype(dtype, jnp.inexact) and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InvalidTypeError(
            f"{where} is {name}, which JAX would silently narrow. Call "
            "jax.config.update('jax_enable_x64', True), or convert it with .float()."
        )
    return dtype


def host_view(dense: torch.Tensor, where: str) -> np.ndarray:
    """Shares a contiguous CPU tensor with NumPy, in any dtype that JAX has."""
    dtype = host_dtype(dense, where)
    array = dense.view(-1).view(torch.uint8).numpy().view(dtype).reshape(dense.shape)
    _check_fits(array, where)
    return array


def _check_fits(array: Any, where: str) -> None:
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
        raise IntegerOverflowError(
            f"{where} holds integers that do not fit in {narrow}. Call "
            "jax.config.update('jax_enable_x64', True)."
        )


def key_words(rng: Any, name: str) -> Any:
    """A single JAX key, typed or raw, as an array of uint32."""
    if isinstance(rng, (jax.Array, np.ndarray)):
        is_typed = jax.dtypes.issubdtype(rng.dtype, jax.dtypes.prng_key)
        if is_typed and rng.ndim == 0:
            return jax.random.key_data(rng)
        if not is_typed and rng.dtype == np.uint32 and rng.shape in ((2,), (4,)):
            return rng
    found = f"an array of shape {np.shape(rng)}" if is_array(rng) else repr(rng)
    advice = " For a batch of keys, use jax.vmap." if is_array(rng) and np.ndim(rng) else ""
    raise InvalidTypeError(
        f"'{name}': rng must be a single JAX key, such as jax.random.key(0), and is {found}."
        + advice
    )
