"""Convolutions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, on_axis, opmath
from jaxtorch_prim.backends.stablehlo.rules.products import convolution_precision
from jaxtorch_prim.backends.stablehlo.table import pulled_back, rule


def per_axis(sizes: int | Sequence[int], rank: int) -> list[int]:
    """One size stands for all the axes."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * rank if len(sizes) == 1 else sizes


@rule("convolution", widens=False)
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        per_axis(sizes, rank) for sizes in (stride, padding, dilation, output_padding)
    )
    pads, spacing = [(size, size) for size in padding], [1] * rank
    if transposed:
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), tuple(range(2, x.ndim)))
        margins = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        pads = [(m, m + extra) for m, extra in zip(margins, output_padding, strict=True)]
        stride, spacing = spacing, stride
    result = lax.conv_general_dilated(
        x,
        weight,
        stride,
        pads,
        lhs_dilation=spacing,
        rhs_dilation=dilation,
        feature_group_count=groups,
        precision=convolution_precision(),
    )
    return result if bias is None else result + on_axis(bias, 1, result.ndim)


@rule("convolution_backward", widens=False)
def _convolution_backward(
    grad_output: Array, x: Array, weight: Array, bias_sizes: Any, output_mask: Any, **options: Any
) -> tuple[Array, ...]:
    def convolve(x: Array, weight: Array) -> Array:
        return _convolution(x, weight, None, **options)

    others = (0, *range(2, x.ndim))
    bias = grad_output.sum(others, dtype=opmath(grad_output.dtype))
    return (*pulled_back(convolve, grad_output, x, weight), bias)
