"""What happens to 64-bit values when JAX's x64 mode is off."""

import jax
import numpy as np
import torch

from jaxtorch_prim.errors import IntegerOverflowError, InvalidTypeError
from jaxtorch_prim.exchange.dtypes import shared_dtype_name

_ENABLE_X64 = 'run `jax.config.update("jax_enable_x64", True)`'
_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def jax_dtype_name(dtype: torch.dtype | np.dtype, where: str) -> str:
    """The dtype that JAX will hold these values in. Refuses floats that it would round."""
    name = shared_dtype_name(dtype, where)
    if name not in _NARROWER or jax.enable_x64.value:
        return name
    if "int" not in name:
        raise InvalidTypeError(
            f"{where} has dtype {name}, which JAX would round to {_NARROWER[name]} because its "
            f"x64 mode is off. Convert it to {_NARROWER[name]} first, or {_ENABLE_X64}."
        )
    return _NARROWER[name]


def narrow_tensor(tensor: torch.Tensor, name: str, where: str) -> torch.Tensor:
    """A copy in 32 bits. On CUDA, checking the values waits for torch's current stream."""
    narrow = tensor.to(getattr(torch, name), memory_format=torch.contiguous_format)
    # Torch has few operators for uint64, so both sides are compared as int64.
    if not torch.equal(narrow.to(torch.int64), tensor.resolve_neg().view(torch.int64)):
        raise _overflow(name, where)
    return narrow


def copy_numpy(array: np.ndarray, where: str) -> np.ndarray:
    """A copy that JAX will take without changing a value."""
    copy = array.astype(jax_dtype_name(array.dtype, where))
    if copy.dtype != array.dtype and not np.array_equal(copy, array):
        raise _overflow(copy.dtype.name, where)
    return copy


def _overflow(name: str, where: str) -> OverflowError:
    return IntegerOverflowError(
        f"{where} holds a value that does not fit in {name}, JAX's widest such type while its "
        f"x64 mode is off. To keep 64 bits, {_ENABLE_X64}."
    )
