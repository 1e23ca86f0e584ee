"""Pooling over the last two or three axes: sliding, adaptive and fractional."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, extremes, is_inexact, on_axis
from jaxtorch_prim.backends.stablehlo.rules.convolution import per_axis
from jaxtorch_prim.backends.stablehlo.rules.indexing import in_range
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rules, transposed

Shape = Sequence[int]


def _windows(
    rank: int,
    shape: Shape,
    pooled: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
) -> dict[str, Any]:
    """The arguments of `reduce_window`. The result's shape shows what `ceil_mode` adds."""
    lead = len(shape) - rank
    kernel, stride, dilation = (
        [1] * lead + per_axis(sizes, rank) for sizes in (kernel, stride or kernel, dilation)
    )
    lows = [0] * lead + per_axis(padding, rank)
    sizes = zip(shape, pooled, kernel, stride, dilation, lows, strict=True)
    pads = [(p, max((m - 1) * s + d * (k - 1) + 1 - n - p, 0)) for n, m, k, s, d, p in sizes]
    return {
        "window_dimensions": kernel,
        "window_strides": stride,
        "padding": pads,
        "window_dilation": dilation,
    }


def _places(x: Array, rank: int) -> Array:
    """Torch's index of each element: its flat position within the pooled axes."""
    plane = x.shape[-rank:]
    return jnp.broadcast_to(jnp.arange(math.prod(plane), dtype=jnp.int32).reshape(plane), x.shape)


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """The last NaN, or else the first of the greatest."""
    (u, i), (v, j) = a, b
    keep = jnp.where(u != u, (v == v) | (i > j), (u > v) | ((u == v) & (i < j)))
    return jnp.where(keep, u, v), jnp.where(keep, i, j)


def _worst(x: Array) -> tuple[Any, Any]:
    return np.array(extremes(x.dtype)[0], x.dtype), np.int32(2**31 - 1)


def _max_pool(
    rank: int,
    call: RuleContext,
    x: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    **_: Any,
) -> tuple[Array, Array]:
    windows = _windows(rank, x.shape, call.out.shape, kernel_size, stride, padding, dilation)
    # Apart, so that XLA drops the slower one where nothing reads the indices.
    _, places = lax.reduce_window((x, _places(x, rank)), _worst(x), _better, **windows)
    return lax.reduce_window(x, _worst(x)[0], lax.max, **windows), places


def _max_pool_backward(rank: int, grad_output: Array, x: Array, indices: Array, **_: Any) -> Array:
    size = math.prod(x.shape[-rank:])
    planes = jnp.zeros((x.size // size, size), grad_output.dtype)
    rows, places = jnp.arange(x.size // size)[:, None], indices.reshape(x.size // size, -1)
    return planes.at[rows, places].add(grad_output.reshape(places.shape)).reshape(x.shape)


def _average_pool(
    rank: int,
    pooled: Shape,
    x: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    windows = _windows(rank, x.shape, pooled, kernel_size, stride, padding)
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **windows)
    counts = np.ones((), int)
    for axis in range(-rank, 0):
        low = windows["padding"][axis][0]
        starts = np.arange(pooled[axis]) * windows["window_strides"][axis] - low
        margin = low if count_include_pad else 0
        ends = np.minimum(starts + windows["window_dimensions"][axis], x.shape[axis] + margin)
        counts = counts * on_axis(ends - np.maximum(starts, -margin), axis, rank)
    divisor = jnp.broadcast_to(convert(divisor_override or counts, x.dtype), total.shape)
    return total / divisor if is_inexact(x) else lax.div(total, divisor)


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's positions, its last repeated to fill the row, and which are no repeats."""
    steps = np.arange(count)[:, None]
    starts, ends = steps * size // count, -(-(steps + 1) * size // count)
    places = starts + np.arange((ends - starts).max())
    return np.minimum(places, ends - 1), places < ends


def _adaptive_average(x: Array, output_size: Shape) -> Array:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        if x.shape[axis] % count == 0:
            x = x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            places, inside = _adaptive_windows(x.shape[axis], count)
            windows = jnp.where(inside, jnp.moveaxis(x, axis, -1)[..., places], 0)
            x = jnp.moveaxis(windows.sum(-1) / inside.sum(-1).astype(x.dtype), -1, axis)
    return x


def _best_of_windows(x: Array, windows: Sequence[Any]) -> tuple[Array, Array]:
    """`windows` has, for each pooled axis, positions of shape (..., results, window)."""
    best = x, _places(x, len(windows))
    for axis, places in enumerate(windows, x.ndim - len(windows)):
        *batch, count, width = places.shape
        flat = places.reshape(*batch, *[1] * (x.ndim - 1 - len(batch)), count * width)
        taken = (jnp.take_along_axis(jnp.moveaxis(a, axis, -1), flat, -1) for a in best)
        split = tuple(a.reshape(*a.shape[:-1], count, width) for a in taken)
        value, place = lax.reduce(split, _worst(x), _better, (x.ndim,))
        best = jnp.moveaxis(value, -1, axis), jnp.moveaxis(place, -1, axis)
    return best


def _adaptive_max(rank: int, call: RuleContext, x: Array, output_size: Any) -> tuple[Array, Array]:
    sizes = zip(x.shape[-rank:], call.out.shape[-rank:], strict=True)
    return _best_of_windows(x, [_adaptive_windows(*pair)[0] for pair in sizes])


def _fractional_max(
    rank: int, x: Array, kernel_size: Any, output_size: Shape, random_samples: Array
) -> tuple[Array, Array]:
    samples = random_samples if x.ndim == rank + 2 else random_samples[0]
    samples = samples[..., ::-1] if rank == 2 else samples
    windows = []
    sizes = zip(x.shape[-rank:], per_axis(kernel_size, rank), output_size, strict=True)
    for axis, (size, width, count) in enumerate(sizes):
        sample, pace = samples[..., axis, None], (size - width) / max(count - 1, 1)
        starts = ((jnp.arange(count) + sample) * pace).astype(int) - (sample * pace).astype(int)
        windows.append(starts.at[..., -1].set(size - width)[..., None] + jnp.arange(width))
    return _best_of_windows(x, windows)


def _max_unpool(rank: int, call: RuleContext, x: Array, indices: Array, **_: Any) -> Array:
    size = math.prod(call.out.shape[-rank:])
    planes = jnp.zeros((call.out.size // size, size), x.dtype)
    places = in_range(call, indices, size).reshape(len(planes), -1)
    filled = planes.at[jnp.arange(len(planes))[:, None], places].set(x.reshape(places.shape))
    return filled.reshape(call.out.shape)


def _register(rank: int) -> None:
    def average(call: RuleContext, x: Array, **options: Any) -> Array:
        return _average_pool(rank, call.out.shape, x, **options)

    def average_backward(grad_output: Array, x: Array, **options: Any) -> Array:
        pool = functools.partial(_average_pool, rank, grad_output.shape, **options)
        return transposed(pool, grad_output, x.shape)

    def adaptive_backward(grad_output: Array, x: Array) -> Array:
        pool = functools.partial(_adaptive_average, output_size=grad_output.shape[-rank:])
        return transposed(pool, grad_output, x.shape)

    max_backward = functools.partial(_max_pool_backward, rank)
    table = {
        "max_pool#_with_indices": functools.partial(_max_pool, rank),
        "adaptive_max_pool#": functools.partial(_adaptive_max, rank),
        "fractional_max_pool#": functools.partial(_fractional_max, rank),
        "max_pool#_with_indices_backward": max_backward,
        "adaptive_max_pool#_backward fractional_max_pool#_backward": max_backward,
        "max_unpool#": functools.partial(_max_unpool, rank),
        "avg_pool#": average,
        "avg_pool#_backward": average_backward,
        "_adaptive_avg_pool#": lambda x, output_size: _adaptive_average(
            x, per_axis(output_size, rank)
        ),
        "_adaptive_avg_pool#_backward": adaptive_backward,
    }
    rules({names.replace("#", f"{rank}d"): function for names, function in table.items()})  # type: ignore[misc]


_register(2)
_register(3)
