"""Interpolation, and sampling at given coordinates."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxtorch_prim.backends.stablehlo.arrays import Array, is_inexact, torch_dtype
from jaxtorch_prim.backends.stablehlo.table import (
    NoTranslation,
    RuleContext,
    pulled_back,
    rule,
    transposed,
)
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# Wider than any filter, in input samples. Antialiasing stretches a filter.
_REACH = 8


def _taps(op: Any, axis: int, size: int, count: int, dtype: Any, options: dict[str, Any]) -> Any:
    """The positions and weights that each result mixes along one axis, read off torch's kernel.

    It is run on combs, whose teeth are so far apart that a result sees only one.
    """
    scales = [name for name in options if name.startswith("scales")]
    scale = options[scales[axis]]
    stretch = max(size / count, 1 / (scale or 1), 1) if op in table.ANTIALIASED_UPSAMPLING else 1
    period = min(size, math.ceil(_REACH * stretch))
    positions = torch.arange(size)
    teeth = positions % period == torch.arange(period)[:, None]

    def response(signal: torch.Tensor) -> np.ndarray:
        # Along the last axis: some kernels take a short cut when that one keeps its size.
        lone = [1] * (len(scales) - 1)
        given = options | dict.fromkeys(scales) | {scales[-1]: scale}
        return op(signal.view(1, period, *lone, size), [*lone, count], **given).view(period, count)

    weights = np.asarray(response(teeth.to(torch_dtype(dtype)))).T
    moments = np.asarray(response((teeth * positions).to(torch_dtype(dtype)))).T
    residues = np.argsort(weights == 0, axis=1, kind="stable")[:, : (weights != 0).sum(1).max()]
    weights, moments = (np.take_along_axis(a, residues, 1) for a in (weights, moments))
    places = moments / np.where(weights == 0, 1, weights)
    return (np.rint((places - residues) / period) * period + residues).astype(np.int32), weights


def _interpolate(name: str, x: Array, output_size: Sequence[int], options: dict[str, Any]) -> Array:
    if not is_inexact(x) and "nearest" not in name:
        raise NoTranslation("it interpolates integers in fixed point")
    op = getattr(torch.ops.aten, name).default
    dtype = x.dtype if is_inexact(x) else jnp.float32
    for axis, count in enumerate(output_size):
        places, weights = _taps(op, axis, x.shape[2 + axis], count, dtype, options)
        x = jnp.moveaxis(x, 2 + axis, -1)
        if weights.shape[1] == 1 and (weights == 1).all():
            x = x[..., places[:, 0]]
        else:
            x = jnp.where(weights != 0, x[..., places] * weights, 0).sum(-1)
        x = jnp.moveaxis(x, -1, 2 + axis)
    return x


def _upsample(call: RuleContext, x: Array, output_size: Sequence[int], **options: Any) -> Array:
    return _interpolate(operator(call.op).name, x, output_size, options)


def _upsample_backward(
    call: RuleContext, grad_output: Array, output_size: Any, input_size: Any, **options: Any
) -> Array:
    name = operator(call.op).name.removesuffix("_backward")
    return transposed(
        lambda x: _interpolate(name, x, output_size, options), grad_output, input_size
    )


for _name in (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
):
    rule(f"{_name}.default")(_upsample)
    rule(f"{_name}_backward.default")(_upsample_backward)


def _padded(place: Array, size: int, padding_mode: int, align_corners: bool) -> Array:
    if padding_mode == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        distance = jnp.abs(place - low)
        rest, flips = distance % max(span, 1), distance // max(span, 1)
        place = jnp.where(flips % 2 == 0, rest, span - rest) + low
    if padding_mode == _ZEROS:
        return place
    # The gradient is zero on the border itself.
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _cubic(distance: Array, *, near: bool) -> Array:
    a = -0.75
    if near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _neighbours(
    coordinate: Array, size: int, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> list[tuple[Array, Any]]:
    pad = functools.partial(
        _padded, size=size, padding_mode=padding_mode, align_corners=align_corners
    )
    place = (coordinate + 1) * (size - align_corners) / 2 - (0 if align_corners else 0.5)
    if interpolation_mode == _NEAREST:
        return [(jnp.round(pad(place)), 1)]
    place = pad(place) if interpolation_mode == _BILINEAR else place
    low = jnp.floor(place)
    t = place - low
    if interpolation_mode == _BILINEAR:
        return [(low, 1 - t), (low + 1, t)]
    distances = {-1: t + 1, 0: t, 1: 1 - t, 2: 2 - t}
    return [(pad(low + k), _cubic(d, near=k in (0, 1))) for k, d in distances.items()]


@rule("grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Array, grid: Array, **options: Any) -> Array:
    sizes = x.shape[2:]

    def sample(image: Array, points: Array) -> Array:
        # A point lists its coordinates from the last axis to the first.
        each = [_neighbours(points[..., -1 - i], size, **options) for i, size in enumerate(sizes)]
        total = jnp.zeros((), x.dtype)
        for corner in itertools.product(*each):
            places, weights = zip(*corner, strict=True)
            inside = [(p >= 0) & (p < size) for p, size in zip(places, sizes, strict=True)]
            values = image.at[(slice(None), *(p.astype(jnp.int32) for p in places))].get(
                mode="clip"
            )
            total += jnp.where(jnp.stack(inside).all(0), values, 0) * math.prod(weights)
        return total

    return jax.vmap(sample)(x, grid)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(
    grad_output: Array, x: Array, grid: Array, output_mask: Any, **options: Any
) -> tuple[Array, ...]:
    return pulled_back(functools.partial(_grid_sample, **options), grad_output, x, grid)
