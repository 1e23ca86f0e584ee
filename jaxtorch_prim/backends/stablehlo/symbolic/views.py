"""View operators as JAX operations, for a storage whose sizes are symbolic.

Other views are read by their strides (`strides.py`), which takes arithmetic that JAX cannot do on
symbolic dimensions.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, first_position, is_at_least
from jaxtorch_prim.backends.stablehlo.symbolic.sizes import Dim
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, named_arguments
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"}


def viewed(node: Node, x: Array) -> list[Array]:
    """Returns the results of a view operator, given its first operand."""
    if node.results[0].dtype != node.args[0].dtype:
        raise NoTranslation(f"{node.op} has no translation for symbolic sizes")
    assert node.overload is not None
    given = named_arguments(node.overload, node.args, node.kwargs)
    if node.op not in table.SPLITS:
        return [_view(node.name, x, given, node.result.shape)]
    axis = given["dim"] % x.ndim
    counts = [1 if node.name == "unbind" else value.shape[axis] for value in node.results]
    starts = itertools.accumulate(counts, initial=0)
    parts = zip(starts, counts, node.results, strict=False)
    return [_part(x, axis, start, count).reshape(value.shape) for start, count, value in parts]


def scattered(name: str, x: Array, given: Mapping[str, Any], part: Array) -> Array:
    """Returns a copy of `x` in which the view of this name holds `part`."""
    places = _view(name, jnp.arange(math.prod(x.shape)).reshape(x.shape), given, part.shape)
    return x.reshape(-1).at[places].set(part).reshape(x.shape)


def _view(name: str, x: Array, given: Mapping[str, Any], shape: Sequence[Dim]) -> Array:
    if name in _RESHAPES:
        return x.reshape(shape)
    if name == "expand":
        return jnp.broadcast_to(x, shape)
    if name == "t":
        return x.T
    if name == "transpose":
        return x.swapaxes(given["dim0"], given["dim1"]) if x.ndim else x
    if name == "permute":
        return x.transpose(given["dims"])
    if name == "diagonal":
        steps, offset = jnp.arange(shape[-1]), given["offset"]
        matrices = jnp.moveaxis(x, (given["dim1"], given["dim2"]), (-2, -1))
        return matrices[..., steps + max(-offset, 0), steps + max(offset, 0)]
    if name == "select":
        axis = given["dim"] % x.ndim
        return _part(x, axis, first_position(given["index"], x.shape[axis]), 1).reshape(shape)
    if name == "slice":
        axis, start = given["dim"] % x.ndim, given["start"]
        start = 0 if start is None else first_position(start, x.shape[axis])
        return _part(x, axis, start, shape[axis], given["step"]).reshape(shape)
    if name == "as_strided":
        # The functionaliser gives it a flat operand, and no offset.
        places = jnp.zeros(shape, int)
        for axis, stride in enumerate(given["stride"]):
            places += lax.broadcasted_iota(places.dtype, shape, axis) * jnp.asarray(stride)
        return x.take(places, mode="clip")
    raise NoTranslation(f"aten.{name} has no translation for symbolic sizes")


def _part(x: Array, axis: int, start: Dim, count: Dim, step: int = 1) -> Array:
    end = start + (count - 1) * step + 1
    if step == 1 and is_at_least(x.shape[axis], end) and is_at_least(count, 0):
        return lax.slice_in_dim(x, start, end, axis=axis)
    # JAX cannot tell that it is within bounds. The recording's conditions say so.
    return x.take(jnp.arange(count) * step + jnp.asarray(start), axis, mode="clip")
