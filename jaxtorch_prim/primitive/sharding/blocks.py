"""Cuts a data-parallel batch into blocks, one for each device, while JAX traces.

XLA decides how a call is sharded only when it compiles, and may decide otherwise for the backward
pass. But random numbers and residuals must mean the same to both. So each block gets its own, and
a shard is then a whole number of blocks.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtorch_prim._compat.jax_internals import tracks_varying_axes, varying_axes
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.primitive.sharding.mesh_types import (
    Names,
    device_count,
    entries,
    free_devices,
    is_sharded,
    mesh_of,
)
from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.program import Derived, Indices, Program

# Odd, and far from any difference between two keys that people make from small seeds.
_KEY_STEP = np.uint32(0x9E3779B9)


class Cut(NamedTuple):
    """Reshapes between a program's arrays and those of the same program in blocks."""

    # The axis of the blocks. None leaves arrays as they are.
    axis: Axis | None

    def split(self, arrays: Sequence[Any], inputs: Iterable[int]) -> list[Any]:
        if (axis := self.axis) is None:
            return list(arrays)
        return [_split(x, axis.inputs[i], axis.size) for x, i in zip(arrays, inputs, strict=True)]

    def merge(self, arrays: Sequence[Any], outputs: Iterable[int]) -> list[Any]:
        if (axis := self.axis) is None:
            return list(arrays)
        return [_merged(x, axis.outputs[i]) for x, i in zip(arrays, outputs, strict=True)]


WHOLE = Cut(None)


def linearize(
    program: Program, operands: Sequence[Any], wrt: Indices, of: Indices
) -> tuple[Cut, Program, Derived]:
    """`program.linearize`, in blocks where that gives each shard its residuals."""
    count = _shard_limit(program, operands) if program.axes and program.root.batch else None
    if (blocks := _in_blocks(program, count, operands)) is None:
        return WHOLE, *program.linearize(wrt, of)
    forward, jvp = blocks.linearize(wrt, of)
    if forward is blocks:
        return WHOLE, program, program.jvp(wrt, of)
    return Cut(blocks.axes[-1]), forward, jvp


def _in_blocks(program: Program, count: int | None, operands: Sequence[Any]) -> Program | None:
    try:
        return None if count is None else program.in_blocks(count)
    except UnsupportedCodeError:
        # Without a mesh, nothing may be sharded at all. The whole call is right either way.
        if mesh_of(map(jax.typeof, operands)).empty:
            return None
        raise


def _shard_limit(program: Program, operands: Sequence[Any]) -> int | None:
    """A multiple of every number of shards that the batch may be cut into."""
    batch, avals = program.axes[-1], [*map(jax.typeof, operands)]
    mesh = mesh_of(avals)
    if mesh.empty:
        is_staged = any(isinstance(x, jax.core.Tracer) for x in operands)
        return _block_count(batch, jax.device_count() if is_staged else 1, avals)
    dims = zip(avals, batch.inputs, strict=True)
    explicit = max(device_count(mesh, entries(a)[dim]) for a, dim in dims if dim is not None)
    return _block_count(batch, explicit * device_count(mesh, tuple(mesh.auto_axes)), avals)


def _block_count(batch: Axis, devices: int, avals: Sequence[Any]) -> int | None:
    """None for no blocks. A single one is still needed to keep an Explicit axis in the types."""
    count, dims = math.gcd(batch.size, devices), zip(avals, batch.inputs, strict=True)
    is_typed = any(entries(aval)[dim] for aval, dim in dims if dim is not None)
    return count if count > 1 or is_typed else None


def with_own_keys(program: Program, operands: Sequence[Any]) -> tuple[Cut, Program, list[Any]]:
    """The call in blocks that each draw other numbers, however they are spread over devices."""
    root, operands, avals = program.root, list(operands), [*map(jax.typeof, operands)]
    assert root.batch is not None
    at, mesh = root.origin.layout.weight_count, mesh_of(avals)
    key = _per_manual_shard(operands[at], operands[at + 1 :])
    count = _block_count(
        root.batch, jax.device_count() if mesh.empty else free_devices(mesh), avals
    )
    blocks = None if root.origin.options.has_side_effect else _in_blocks(program, count, operands)
    if blocks is None:
        operands[at] = key
        return WHOLE, program, operands
    cut, others = Cut(blocks.axes[-1]), [i for i in range(len(operands)) if i != at]
    operands = cut.split([operands[i] for i in others], others)
    operands.insert(at, varied(key[None], np.arange(blocks.axes[-1].size)[:, None]))
    return cut, blocks, operands


def _per_manual_shard(key: Any, arguments: Sequence[Any]) -> Any:
    """Under `shard_map`, another key on each mesh axis along which only the arguments vary."""
    mesh = jax.sharding.get_abstract_mesh()
    names = tuple(mesh.manual_axes)
    if tracks_varying_axes():
        sharded = varying_axes(map(jax.typeof, arguments)) - varying_axes([jax.typeof(key)])
        names = tuple(name for name in names if name in sharded)
    elif len(names) > 1:
        # Some may hold replicas, which must agree, and nothing says which.
        names = ()
    if not names:
        return key
    # Past the numbers of the blocks within any one shard.
    return varied(key, jax.lax.axis_index(names) * mesh.size)


def varied(key: Any, number: Any) -> Any:
    """Another key for each number. Whatever draws from a key hashes it first."""
    return key + number.astype(np.uint32) * _KEY_STEP


def _split(array: Any, dim: int | None, count: int) -> Any:
    if dim is None:
        return array
    shape, spec = list(array.shape), entries(jax.typeof(array))
    shape[dim : dim + 1] = count, shape[dim] // count
    spec.insert(dim + 1, ())
    return _reshaped(array, shape, spec)


def _merged(array: Any, dim: int | None) -> Any:
    if dim is None:
        return array
    shape, spec = list(array.shape), entries(jax.typeof(array))
    shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
    del spec[dim + 1]
    return _reshaped(array, shape, spec)


def _reshaped(array: Any, shape: list[int], spec: list[Names]) -> Any:
    aval = jax.typeof(array)
    if not is_sharded(aval):
        return jnp.reshape(array, shape)
    sharding = jax.NamedSharding(aval.sharding.mesh, jax.P(*(names or None for names in spec)))
    return jnp.reshape(array, shape, out_sharding=sharding)
