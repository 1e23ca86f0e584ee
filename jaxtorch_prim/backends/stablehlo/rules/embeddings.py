"""Embedding tables and bags."""

from typing import Any

import jax.numpy as jnp

from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.rules.indexing import in_range
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, RuleContext, rule

_MEAN, _MAX = 1, 2


@rule("embedding", widens=False)
def _embedding(call: RuleContext, weight: Array, indices: Array, **for_backward: Any) -> Array:
    return weight.at[in_range(call, indices, len(weight))].get(mode="promise_in_bounds")


@rule("embedding_dense_backward")
def _embedding_backward(
    call: RuleContext,
    grad_output: Array,
    indices: Array,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> Array:
    rows = in_range(call, indices, num_weights)
    if scale_grad_by_freq:
        grad_output /= jnp.zeros(num_weights, grad_output.dtype).at[rows].add(1)[rows][..., None]
    rows = jnp.where(rows == padding_idx, num_weights, rows)
    return jnp.zeros(call.out.shape, grad_output.dtype).at[rows].add(grad_output, mode="drop")


def _bags(indices: Array, offsets: Array, count: int, padding_idx: int) -> tuple[Array, Array]:
    """The bag of each index, which is `count` if it is in none, and the size of each bag."""
    bags = jnp.searchsorted(offsets, jnp.arange(indices.size), side="right") - 1
    bags = jnp.where(indices == padding_idx, count, bags)
    return bags, jnp.zeros(count, jnp.int32).at[bags].add(1, mode="drop")


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: RuleContext,
    weight: Array,
    indices: Array,
    offsets: Array,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int,
    scale_grad_by_freq: bool,
    **_: Any,
) -> tuple[Any, ...]:
    if scale_grad_by_freq:
        # Libtorch's backward kernel reads the results that this rule leaves out.
        raise NoTranslation("it scales gradients by frequency")
    in_order = (offsets[0] == 0) & (jnp.diff(offsets, append=indices.size) >= 0).all()
    call.require(in_order, "The offsets of an embedding bag do not rise from 0 within its indices.")
    rows = _embedding(call, weight, indices)
    bags, sizes = _bags(indices, offsets, call.out.shape[0], padding_idx)
    if mode == _MAX:
        best = jnp.full(call.out.shape, -jnp.inf, rows.dtype).at[bags].max(rows, mode="drop")
        places = jnp.where(rows == best[bags], jnp.arange(len(rows))[:, None], len(rows))
        first = jnp.full(best.shape, len(rows)).at[bags].min(places, mode="drop")
        return jnp.where(sizes[:, None] > 0, best, 0), None, None, indices[first]
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    total = jnp.zeros(call.out.shape, rows.dtype).at[bags].add(rows, mode="drop")
    return (total / jnp.maximum(sizes, 1)[:, None] if mode == _MEAN else total,)


@rule("_embedding_bag_backward", is_needed=True)
def _embedding_bag_backward(
    call: RuleContext,
    grad: Array,
    indices: Array,
    offsets: Array,
    maximum_indices: Array,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Array | None,
    padding_idx: int,
    **_: Any,
) -> Array:
    if scale_grad_by_freq:
        raise NoTranslation("it scales gradients by frequency")
    bags, sizes = _bags(indices, offsets, len(grad), padding_idx)
    zeros = jnp.zeros(call.out.shape, grad.dtype)
    if mode == _MAX:
        grad = jnp.where(sizes[:, None] > 0, grad, 0)
        return zeros.at[maximum_indices, jnp.arange(grad.shape[1])].add(grad)
    if mode == _MEAN:
        grad /= jnp.maximum(sizes, 1)[:, None]
    rows = grad.at[bags].get(mode="fill", fill_value=0)
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    return zeros.at[in_range(call, indices, len(zeros))].add(rows)


@rule("_embedding_bag_per_sample_weights_backward", is_needed=True)
def _sample_weights_backward(
    call: RuleContext,
    grad: Array,
    weight: Array,
    indices: Array,
    offsets: Array,
    padding_idx: int,
    **_: Any,
) -> Array:
    bags, _sizes = _bags(indices, offsets, len(grad), padding_idx)
    rows = grad.at[bags].get(mode="fill", fill_value=0)
    return (rows * _embedding(call, weight, indices)).sum(-1)
