"""What one device does for a sharded call: its own rows, and the sums over everyone's."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxtorch_prim._compat.jax_partitioning import DEVICES
from jaxtorch_prim.primitive.sharding.blocks import varied
from jaxtorch_prim.programs.axes import resized
from jaxtorch_prim.programs.program import Program

_REPLICAS = -1


class Grid(Protocol):
    """Devices, with a dimension for each of a program's axes and a last one for replicas."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def position(self, dim: int) -> Any: ...

    def sum(self, array: Any, dim: int) -> Any: ...


class NumberedGrid(NamedTuple):
    """Inside XLA's partitioner, which knows devices by number."""

    devices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.devices.shape

    def position(self, dim: int) -> Any:
        positions = np.unravel_index(np.argsort(self.devices, axis=None), self.shape)[dim]
        return jnp.asarray(positions, np.int32)[jax.lax.axis_index(DEVICES)]

    def sum(self, array: Any, dim: int) -> Any:
        groups = np.moveaxis(self.devices, dim, -1).reshape(-1, self.shape[dim]).tolist()
        return jax.lax.psum(array, DEVICES, axis_index_groups=groups)


class NamedGrid(NamedTuple):
    """Inside `shard_map`, with the mesh axes of each dimension."""

    names: Sequence[tuple[str, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(jax.lax.axis_size(names) if names else 1 for names in self.names)

    def position(self, dim: int) -> Any:
        return jax.lax.axis_index(self.names[dim])

    def sum(self, array: Any, dim: int) -> Any:
        return jax.lax.psum(array, self.names[dim])


def run_shard(primitive: Primitive, program: Program, grid: Grid, *operands: Any) -> list[Any]:
    sizes = tuple(axis.size // n for axis, n in zip(program.axes, grid.shape[:-1], strict=True))
    shard, specs = program.shard(sizes), list(program.outputs)
    for axis, size in zip(program.axes, sizes, strict=True):
        specs = resized(specs, axis.outputs, size)
    inputs = [x.reshape(spec.shape) for x, spec in zip(operands, shard.inputs, strict=True)]
    if program.origin.options.has_side_effect:
        results = _run_once(primitive, shard, grid, _with_shards_key(program, grid, inputs))
    else:
        results = primitive.bind(*inputs, program=shard)
    results = [x.reshape(spec.shape) for x, spec in zip(results, specs, strict=True)]
    for dim, axis in enumerate(program.axes):
        for i in axis.summed if grid.shape[dim] > 1 else ():
            results[i] = grid.sum(results[i], dim)
    return results


def _run_once(primitive: Primitive, shard: Program, grid: Grid, inputs: list[Any]) -> list[Any]:
    """On the first of a shard's replicas, which hands the results to the others."""

    def run() -> list[Any]:
        return primitive.bind(*inputs, program=shard)

    if grid.shape[_REPLICAS] == 1:
        return run()
    zeros = [jnp.zeros(spec.shape, spec.dtype) for spec in shard.outputs]
    results = jax.lax.cond(grid.position(_REPLICAS) == 0, run, lambda: zeros)
    return [grid.sum(_bits(x), _REPLICAS).astype(_bits(x).dtype).view(x.dtype) for x in results]


def _bits(array: Any) -> Any:
    """Adding 0.0 would change -0.0 and subnormal numbers."""
    is_real = jnp.issubdtype(array.dtype, jnp.floating)
    return array.view(f"uint{8 * array.dtype.itemsize}") if is_real else array


def _with_shards_key(program: Program, grid: Grid, inputs: list[Any]) -> list[Any]:
    """Code with side effects has no backward pass to agree with, and so no blocks."""
    root, batch = program.root, len(program.axes) - 1
    if root.origin.layout.has_key and root.batch and grid.shape[batch] > 1:
        at = root.origin.layout.weight_count
        inputs[at] = varied(inputs[at], grid.position(batch))
    return inputs
