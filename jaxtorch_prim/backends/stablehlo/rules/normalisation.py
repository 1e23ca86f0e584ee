"""Batch normalisation, which updates its running statistics. PyTorch defines the other kinds."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, on_axis
from jaxtorch_prim.backends.stablehlo.table import rule


@rule("native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm")
def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    **rates: float,
) -> tuple[Any, ...]:
    momentum, eps = rates.values()  # cuDNN has names of its own for them.
    updated = []
    if training:
        others, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
        mean = x.mean(others)
        variance = jnp.square(x - on_axis(mean, 1, x.ndim)).mean(others)
        for old, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            updated += [] if old is None else [(1 - momentum) * old + momentum * new]
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    inverse = lax.rsqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    result = (x - on_axis(mean, 1, x.ndim)) * on_axis(scale, 1, x.ndim)
    if bias is not None:
        result += on_axis(bias, 1, x.ndim)
    return result, mean, inverse, None, *updated


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    grad_w: Array, saved_v: Array, saved_g: Array, saved_norms: Array, dim: int
) -> tuple[Array, Array]:
    others = tuple(i for i in range(saved_v.ndim) if i != dim % saved_v.ndim)
    grad_g = (grad_w * saved_v).sum(others, keepdims=True) / saved_norms
    return saved_g / saved_norms * (grad_w - saved_v * grad_g / saved_norms), grad_g
