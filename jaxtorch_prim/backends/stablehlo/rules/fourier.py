"""Fourier transforms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.table import rule


def _scaled(result: Array, shape: Sequence[int], dim: Sequence[int], normalization: int) -> Array:
    """Torch divides by the signal's size to the power 0, 1/2 or 1."""
    return result * math.prod(shape[axis] for axis in dim) ** (-normalization / 2)


def _unscaled(x: Array, dim: Sequence[int], *, forward: bool) -> Array:
    # XLA takes three axes at a time.
    for start in range(0, len(dim), 3):
        some = dim[start : start + 3]
        x = jnp.fft.fftn(x, axes=some) if forward else jnp.fft.ifftn(x, axes=some, norm="forward")
    return x


@rule("_fft_c2c")
def _complex(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return _scaled(_unscaled(x, dim, forward=forward), x.shape, dim, normalization)


@rule("_fft_r2c")
def _from_real(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dim[-1])
    return _scaled(_unscaled(last, dim[:-1], forward=True), x.shape, dim, normalization)


@rule("_fft_c2r")
def _to_real(x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    x = _unscaled(x, dim[:-1], forward=False)
    result = jnp.fft.irfft(x, last_dim_size, dim[-1], norm="forward")
    return _scaled(result, result.shape, dim, normalization)
