"""Gathers and scatters. XLA would clamp an index that torch raises on, so each is checked."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import (
    Array,
    along,
    convert,
    extremes,
    is_at_least,
    is_inexact,
)
from jaxtorch_prim.backends.stablehlo.rules.elementwise import divide
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, RuleContext, rule, rules
from jaxtorch_prim.ir import operator_table as table

_UPDATES = {
    **dict.fromkeys(("sum", "add", "mean"), "add"),
    **dict.fromkeys(("prod", "multiply"), "multiply"),
    "amax": "max",
    "amin": "min",
}


def in_range(call: RuleContext, index: Array, size: int, *, wraps: bool = False) -> Array:
    """The index as a valid, nonnegative one. With `wraps`, a negative one counts from the end."""
    index = index.astype(jnp.int64)
    if call.op not in table.UNCHECKED_INDEX:
        holds = (index >= (-size if wraps else 0)) & (index < size)
        call.require(holds, f"An index is out of range for an axis of size {size}, in {call.op}.")
    index = jnp.where(index < 0, index + size, index) if wraps else index
    return jnp.clip(index, 0, size - 1).astype(jnp.int64 if is_at_least(size, 2**31) else jnp.int32)


def _get(x: Array, where: Any) -> Array:
    return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _update(
    x: Array, where: Any, source: Any, reduce: str | None, include_self: bool = True
) -> Array:
    def applied(target: Array, how: str, values: Any) -> Array:
        update = getattr(target.at[where], how)
        values = convert(values, target.dtype)
        return update(values, mode="promise_in_bounds", wrap_negative_indices=False)

    if reduce is None:
        return applied(x, "set", source)
    how = _UPDATES[reduce]
    if x.dtype == jnp.bool_:
        how = {"add": "max", "multiply": "min"}.get(how, how)
    if not include_self:
        least, greatest = extremes(x.dtype)
        x = applied(x, "set", {"add": 0, "multiply": 1, "max": least, "min": greatest}[how])
    x = applied(x, how, source)
    if reduce != "mean":
        return x
    counts = jnp.maximum(applied(jnp.full(x.shape, int(include_self)), "add", 1), 1)
    return divide(x, counts.astype(x.dtype)) if is_inexact(x) else x // counts


@rule("gather", widens=False)
def _gather(call: RuleContext, x: Array, dim: int, index: Array) -> Array:
    (x, dim), (index, _) = along(x, dim), along(index, 0)
    x = x[tuple(slice(None if i == dim else size) for i, size in enumerate(index.shape))]
    return jnp.take_along_axis(x, in_range(call, index, x.shape[dim]), dim, mode="clip")


@rule("scatter scatter_reduce")
def _scatter(
    call: RuleContext,
    x: Array,
    dim: int,
    index: Array,
    src: Array | None = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    (x, dim), (index, _) = along(x, dim), along(index, 0)
    where = [lax.broadcasted_iota(jnp.int32, index.shape, i) for i in range(x.ndim)]
    where[dim] = in_range(call, index, x.shape[dim])
    if src is not None:
        value = along(src, 0)[0][tuple(map(slice, index.shape))]
    return _update(x, tuple(where), value, reduce, include_self)


def _slabs(
    call: RuleContext, x: Array, dim: int, index: Array, *, wraps: bool = False
) -> tuple[Array, Any]:
    """The array, and the subscript for these positions along one axis."""
    x, dim = along(x, dim)
    return x, (*[slice(None)] * dim, in_range(call, index.reshape(-1), x.shape[dim], wraps=wraps))


def _subscript(call: RuleContext, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(map(_is_mask, indices)):
        raise NoTranslation("it mixes a mask with other indices")
    return tuple(
        slice(None) if index is None else in_range(call, index, size, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


@rule("index_put _unsafe_index_put _index_put_impl_")
def _index_put(
    call: RuleContext,
    x: Array,
    indices: Sequence[Array | None],
    values: Array,
    accumulate: bool,
    unsafe: bool = False,
) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _put_where(call, x, *given[0], convert(values, x.dtype), accumulate)
    where = _subscript(call, x, indices)
    shape = jax.eval_shape(_get_by(where), x).shape
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    return _update(x, where, values, "sum" if accumulate else None)


def _get_by(where: Any) -> Any:
    return lambda x: _get(x, where)


def _put_where(
    call: RuleContext, x: Array, axis: int, mask: Array, values: Array, adds: bool
) -> Array:
    """`x[mask] = values`, whose result has a fixed shape although `x[mask]` has none."""
    flat = x.reshape(*x.shape[:axis], mask.size, *x.shape[axis + mask.ndim :])
    mask = mask.reshape(-1) != 0
    values = values.reshape(((1,) * flat.ndim + values.shape)[-flat.ndim :])
    if (count := values.shape[axis]) != 1:
        call.require(mask.sum() == count, f"A mask does not select the {count} values put in it.")
        if not count:
            return x
        values = jnp.take(values, jnp.cumsum(mask) - 1, axis, mode="clip")
    mask = mask.reshape(-1, *[1] * (flat.ndim - axis - 1))
    return jnp.where(mask, flat + values if adds else values, flat).reshape(x.shape)


@rule("masked_scatter", widens=False)
def _masked_scatter(call: RuleContext, x: Array, mask: Array, source: Array) -> Array:
    mask = jnp.broadcast_to(mask, call.out.shape)
    call.require(
        mask.sum() <= source.size, "masked_scatter has fewer values than its mask selects."
    )
    if not source.size:
        return x
    taken = jnp.take(source.reshape(-1), jnp.cumsum(mask) - 1, mode="clip")
    return jnp.where(mask, taken.reshape(mask.shape), x)


@rule("masked_scatter_backward", widens=False)
def _masked_scatter_backward(grad_output: Array, mask: Array, sizes: Sequence[int]) -> Array:
    grad_output, mask = (a.reshape(-1) for a in jnp.broadcast_arrays(grad_output, mask))
    flat = jnp.zeros(math.prod(sizes), grad_output.dtype)
    places = jnp.where(mask, jnp.cumsum(mask) - 1, flat.size)
    return flat.at[places].set(grad_output, mode="drop").reshape(sizes)


@rule("put")
def _put(call: RuleContext, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    slabs = _slabs(call, x.reshape(-1), 0, index, wraps=True)
    return _update(*slabs, source.reshape(-1), "sum" if accumulate else None).reshape(x.shape)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(call: RuleContext, repeats: Array, output_size: int) -> Array:
    holds = (repeats >= 0).all() & (repeats.sum() == output_size)
    call.require(holds, "The repeats of repeat_interleave do not add up to its output_size.")
    return jnp.repeat(jnp.arange(repeats.size), repeats, total_repeat_length=output_size)


rules(
    {
        "index _unsafe_index": lambda call, x, indices: _get(x, _subscript(call, x, indices)),
        "index_select": lambda call, x, dim, index: _get(*_slabs(call, x, dim, index)),
        "take": lambda call, x, index: _get(
            x.reshape(-1), in_range(call, index, x.size, wraps=True)
        ),
        "index_copy": lambda call, x, dim, index, source: _update(
            *_slabs(call, x, dim, index), source, None
        ),
        "index_fill": lambda call, x, dim, index, value: _update(
            *_slabs(call, x, dim, index, wraps=True), value, None
        ),
    },
    widens=False,
)
rules(
    {
        "scatter_add": lambda call, x, dim, index, src: _scatter(
            call, x, dim, index, src, reduce="sum"
        ),
        "index_add": lambda call, x, dim, index, source, alpha: _update(
            *_slabs(call, x, dim, index), source * convert(alpha, source.dtype), "sum"
        ),
        "index_reduce": lambda call, x, dim, index, source, reduce, include_self: _update(
            *_slabs(call, x, dim, index), source, reduce, include_self
        ),
        "nonzero_static": lambda x, size, fill_value: (
            jnp.argwhere(x, size=size, fill_value=fill_value) if x.size else fill_value
        ),
    }
)
