"""Sorting, order statistics and searching. NaN counts as the greatest value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, along, convert, is_inexact, promoted
from jaxtorch_prim.backends.stablehlo.rules.elementwise import divide
from jaxtorch_prim.backends.stablehlo.rules.indexing import in_range
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule, rules


@rule("sort")
def _sort(x: Array, dim: int, descending: bool = False, stable: Any = True) -> tuple[Array, Array]:
    x, dim = along(x, dim)
    order = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@rule("topk")
def _topk(x: Array, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Array, Array]:
    x, dim = along(x, dim)
    if largest and is_inexact(x):
        # XLA puts a NaN whose sign bit is set last.
        keys = jnp.moveaxis(jnp.where(jnp.isnan(x), jnp.nan, x), dim, -1)
        values, order = (jnp.moveaxis(part, -1, dim) for part in lax.top_k(keys, k))
    else:
        values, order = (lax.slice_in_dim(p, 0, k, axis=dim) for p in _sort(x, dim, largest))
    return values, order


def _ranked(x: Array, dim: int, rank: Any) -> list[Array]:
    """The value and position that sorting puts at `rank`."""
    x, dim = along(x, dim)
    rank = jnp.broadcast_to(rank, [1 if i == dim else size for i, size in enumerate(x.shape)])
    return [jnp.take_along_axis(part, rank, dim) for part in _sort(x, dim)]


def _median(skips_nan: bool, x: Array, dim: int | None = None) -> Any:
    if dim is None:
        return _median(skips_nan, x.reshape(-1), 0)[0] if x.size else jnp.nan
    x, dim = along(x, dim)
    numbers = (~jnp.isnan(x)).sum(dim, keepdims=True)
    middle = jnp.maximum(numbers - 1, 0) // 2
    # The first NaN comes right after the numbers.
    return _ranked(x, dim, jnp.where(skips_nan or numbers == x.shape[dim], middle, numbers))


@rule("histc")
def _histc(call: RuleContext, x: Array, bins: int, min: float, max: float) -> Array:
    low, high = convert(min, x.dtype), convert(max, x.dtype)
    if min == max and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    call.require(jnp.isfinite(high - low), "The range of torch.histc is not finite.")
    places = jnp.minimum(divide((x - low) * bins, high - low).astype(int), bins - 1)
    places = jnp.where((x >= low) & (x <= high), places, bins)
    return jnp.zeros(bins, int).at[places].add(1, mode="drop")


@rule("searchsorted", widens=False)
def _searchsorted(
    call: RuleContext,
    sorted_sequence: Array,
    x: Any,
    right: bool,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        order = in_range(call, sorter, sorted_sequence.shape[-1])
        sorted_sequence = jnp.take_along_axis(sorted_sequence, order, -1)
    dtype = promoted(sorted_sequence, x)
    search = functools.partial(jnp.searchsorted, side="right" if right else side or "left")
    for _ in sorted_sequence.shape[:-1]:
        search = jax.vmap(search)
    x = convert(x, dtype)
    found = search(convert(sorted_sequence, dtype), x)
    return jnp.where(jnp.isnan(x), sorted_sequence.shape[-1], found)


rules(
    {
        "kthvalue": lambda x, k, dim: _ranked(x, dim, k - 1),
        "median": functools.partial(_median, False),
        "nanmedian": functools.partial(_median, True),
        "bucketize": lambda call, x, boundaries, right: _searchsorted(call, boundaries, x, right),
    },
    widens=False,
)
