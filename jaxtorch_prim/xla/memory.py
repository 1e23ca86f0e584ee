"""A graph's storages as immutable arrays, so that views and in-place writes become values."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim.programs.graphs.graph import Value
from jaxtorch_prim.xla import strides
from jaxtorch_prim.xla.arrays import Array, is_complex, jax_dtype


@dataclasses.dataclass
class _Storage:
    """Its contents are `array`, laid out as `layout`."""

    layout: Value
    array: Array
    views: dict[Value, Array] = dataclasses.field(default_factory=dict)


class Memory:
    def __init__(self) -> None:
        self._storages: dict[object, _Storage] = {}
        # The views that torch conjugates or negates lazily.
        self.conjugated: set[Value] = set()
        self.negated: set[Value] = set()

    def copy(self) -> "Memory":
        other = copy.copy(self)
        other._storages = dict(self._storages)
        return other

    def define(self, value: Value, array: Array) -> None:
        """Gives a new storage its contents."""
        self._storages[value.storage] = _Storage(value, array, {value: array})

    def alias(self, view: Value, of: Value, *, conjugate: bool, negate: bool) -> None:
        for members, flips in ((self.conjugated, conjugate), (self.negated, negate)):
            if (of in members) != flips:
                members.add(view)

    def read(self, value: Value) -> Array:
        if 0 in value.shape:
            return jnp.zeros(value.shape, jax_dtype(value.dtype))
        views = self._storages[value.storage].views
        if value not in views:
            views[value] = strides.read(self._contents(value), value)
        return views[value]

    def write(self, value: Value, array: Array) -> None:
        if 0 in value.shape:
            return
        held = self._storages[value.storage].layout
        is_plain = value not in self.conjugated and value not in self.negated
        if is_plain and value.dtype == held.dtype and strides.is_whole(value, held.span):
            self.define(value, array)
            return
        contents = strides.write(self._contents(value), value, array)
        contents = self._seen_by(value, contents, held.dtype)
        self.define(contiguous(held, contents.shape), contents)

    def _contents(self, viewer: Value) -> Array:
        storage = self._storages[viewer.storage]
        layout, array = storage.layout, storage.array
        if strides.is_whole(layout, layout.span):
            array = strides.in_memory_order(array, layout)
        elif array.size:
            array = strides.write(jnp.zeros(layout.span, array.dtype), layout, array)
        return self._seen_by(viewer, array, viewer.dtype)

    def _seen_by(self, viewer: Value, array: Array, dtype: torch.dtype) -> Array:
        """Between a storage's contents and what a view makes of them, in either direction."""
        conj: Callable[[Any], Any] = jnp.conj if viewer in self.conjugated else lambda x: x
        target = jax_dtype(dtype)
        if is_complex(array):
            array = _reinterpreted(conj(array), target)
        else:
            array = conj(_reinterpreted(array, target))
        return -array if viewer in self.negated else array


def contiguous(like: Value, shape: tuple[int, ...]) -> Value:
    steps = torch.empty(shape, device="meta").stride()
    return dataclasses.replace(like, shape=shape, strides=steps, offset=0)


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
