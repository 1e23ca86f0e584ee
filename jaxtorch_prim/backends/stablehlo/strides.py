"""Reads and writes a strided view of a storage, which is an array in memory order.

Every view operator comes down to this. Nearly every view is a block of some reshaping of its
storage, and costs a slice and a transposition that XLA fuses. The others are gathers.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, is_complex, jax_dtype
from jaxtorch_prim.ir.graph import Value


class _Block(NamedTuple):
    grid: list[int]
    starts: list[int]
    limits: list[int]
    steps: list[int]


def _memory_order(view: Value) -> list[int]:
    """The axes that move through memory, outermost first."""
    moving = (i for i, size in enumerate(view.shape) if size > 1 and view.strides[i])
    return sorted(moving, key=lambda axis: -view.strides[axis])


def _block(view: Value, size: int) -> _Block | None:
    block, offset = _Block([], [], [], []), view.offset
    for count, stride in [*((view.shape[i], view.strides[i]) for i in _memory_order(view)), (1, 1)]:
        unit = math.gcd(size, stride)
        start, offset = divmod(offset, unit)
        extent, step = size // unit, stride // unit
        limit = start + (count - 1) * step + 1
        if limit > extent:
            return None
        if extent > 1:
            for items, item in zip(block, (extent, start, limit, step), strict=True):
                items.append(item)
        size = unit
    return block


def _positions(view: Value) -> Array:
    order = _memory_order(view)
    shape = [view.shape[i] for i in order]
    dtype = jnp.int32 if view.span < 2**31 else jnp.int64
    steps = (lax.broadcasted_iota(dtype, shape, n) * view.strides[i] for n, i in enumerate(order))
    return sum(steps, jnp.full(shape, view.offset, dtype))


def is_whole(view: Value, size: int) -> bool:
    """Whether it shows each element of a storage of this size exactly once."""
    return view.span == math.prod(view.shape) >= size > 0 and (
        (block := _block(view, view.span)) is not None
        and math.prod(block.grid) == math.prod(view.shape[i] for i in _memory_order(view))
    )


def in_memory_order(array: Array, view: Value) -> Array:
    order = _memory_order(view)
    moving = sorted(order)
    once = [size if i in moving else 1 for i, size in enumerate(view.shape)]
    if tuple(once) != array.shape:
        array = lax.slice(array, [0] * array.ndim, once)
    array = lax.reshape(array, [view.shape[i] for i in moving])
    return lax.transpose(array, [moving.index(i) for i in order])


def read(storage: Array, view: Value) -> Array:
    order = _memory_order(view)
    block = _block(view, storage.size)
    if block is None:
        part = storage.reshape(-1).at[_positions(view)].get(mode="promise_in_bounds")
    else:
        part = lax.reshape(storage, block.grid)
        if math.prod(view.shape[i] for i in order) != part.size:
            part = lax.slice(part, block.starts, block.limits, block.steps)
    moving = sorted(order)
    part = lax.reshape(part, [view.shape[i] for i in order])
    part = lax.transpose(part, [order.index(i) for i in moving])
    if part.size == math.prod(view.shape):
        return lax.reshape(part, view.shape)
    return lax.broadcast_in_dim(part, view.shape, moving)


def write(storage: Array, view: Value, array: Array) -> Array:
    part = in_memory_order(array, view)
    block = _block(view, storage.size)
    if block is None:
        return storage.reshape(-1).at[_positions(view)].set(part, mode="promise_in_bounds")
    slices = tuple(map(slice, block.starts, block.limits, block.steps))
    storage = lax.reshape(storage, block.grid)
    part = lax.reshape(part, [len(range(s.start, s.stop, s.step)) for s in slices])
    if all(step == 1 for step in block.steps):
        return lax.dynamic_update_slice(storage, part, block.starts)
    return storage.at[slices].set(part)


def view_of(array: Array, base: Value, view: Value) -> Array:
    """Returns what `view` shows of a storage whose `base` holds this array."""
    if 0 in view.shape:
        return jnp.zeros(view.shape, jax_dtype(view.dtype))
    if is_whole(base, base.span):
        array = in_memory_order(array, base)
    elif array.size:
        array = write(jnp.zeros(base.span, array.dtype), base, array)
    return read(_reinterpreted(array, jax_dtype(view.dtype)), view)


def _reinterpreted(array: Array, dtype: Any) -> Array:
    """The same bytes as another dtype."""
    if array.dtype == dtype:
        return array
    if is_complex(array):
        return _reinterpreted(jnp.stack([array.real, array.imag], -1), dtype)
    flat = array.reshape(-1)
    flat = jnp.pad(flat, (0, -flat.size % max(dtype.itemsize // flat.dtype.itemsize, 1)))
    if dtype.kind != "c":
        return flat.view(dtype)
    pairs = _reinterpreted(flat, jnp.finfo(dtype).dtype).reshape(-1, 2)
    return lax.complex(pairs[:, 0], pairs[:, 1])
