"""Lowering for many devices: each runs the program for its own rows."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxtorch_prim._compat import jax_partitioning as xla
from jaxtorch_prim._compat.jax_internals import is_exporting
from jaxtorch_prim.primitive.blocks import varied
from jaxtorch_prim.primitive.mesh_types import mesh_of
from jaxtorch_prim.programs.axes import resized
from jaxtorch_prim.programs.program import Program

Rule = Callable[..., Sequence[Any]]


def with_mesh_types(rule: Rule) -> Rule:
    """Shows `rule` Explicit axes as Auto ones, and holds its results to their types."""

    def lower(context: mlir.LoweringRuleContext, *operands: Any, program: Program) -> Sequence[Any]:
        mesh = mesh_of([*context.avals_in, *context.avals_out])
        if not mesh.explicit_axes:
            return rule(context, *operands, program=program)
        auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))
        avals_in, avals_out = (
            [aval.update(sharding=jax.NamedSharding(auto, jax.P())) for aval in avals]
            for avals in (context.avals_in, context.avals_out)
        )
        with jax.sharding.use_abstract_mesh(auto):
            untyped = context.replace(avals_in=avals_in, avals_out=avals_out)
            results = rule(untyped, *operands, program=program)
        typed = zip(results, context.avals_out, strict=True)
        return [xla.constrain_to_type(context, result, aval) for result, aval in typed]

    return lower


def partitioned(primitive: Primitive, platform: str, rule: Rule) -> Rule:
    """`rule` emits a call that XLA would repeat on every device, on gathered operands."""

    def lower(context: mlir.LoweringRuleContext, *operands: Any, program: Program) -> Sequence[Any]:
        count, has_side_effect = xla.partition_count(context), program.source.options.has_side_effect
        # An exported artefact cannot call back into Python to be partitioned.
        can_shard = not is_exporting(context) and len(_shard_counts(program, count)) > 1
        if count == 1 or not (can_shard or has_side_effect):
            return rule(context, *operands, program=program)
        partitioner = _Partitioner(primitive, platform, program, count)
        return xla.emit(
            context,
            operands,
            partitioner,
            key=partitioner.key(),
            factors=partitioner.factors(),
            has_side_effect=has_side_effect,
        )

    return lower


def _shard_counts(program: Program, devices: int) -> list[tuple[int, ...]]:
    """Each way to cut the program's axes evenly on so many devices, the finest last."""
    limits = (math.gcd(axis.size, devices) if axis.size else 1 for axis in program.axes)
    divisors = ([n for n in range(1, limit + 1) if limit % n == 0] for limit in limits)
    fitting = (c for c in itertools.product(*divisors) if devices % math.prod(c) == 0)
    return sorted(fitting, key=lambda counts: (math.prod(counts), counts[::-1]))


class _Partitioner:
    """Works in grids: device numbers by shard of each axis, then manual shard, then replica."""

    def __init__(self, primitive: Primitive, platform: str, program: Program, count: int) -> None:
        self._primitive, self._platform, self._program = primitive, platform, program
        self._count, self._x64 = count, jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self._ranks = [len(spec.shape) for spec in (*program.inputs, *program.outputs)]
        # For each operand and result, where it has each axis.
        self._dims = [
            [(*axis.inputs, *axis.outputs)[i] for axis in program.axes]
            for i in range(len(self._ranks))
        ]
        # They keep the shards' programs published.
        self._modules: dict[Any, xla.Module] = {}

    def key(self) -> str:
        """The same in any process. Also reports a shard's errors before XLA is in the way."""
        options = _shard_counts(self._program, self._count)
        # An executable from elsewhere may call the program for any size of shard.
        needed = options if xla.may_skip_compilation() else options[-1:]
        grids = (np.arange(self._count).reshape(*counts, 1, -1) for counts in needed)
        program = self._program
        parts = program.inputs, program.axes, [self._module(grid).text for grid in grids]
        return f"{program.label}-{hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()}"

    def factors(self) -> list[list[str | None]]:
        return [
            [f"rows_{dims.index(dim)}" if dim in dims else None for dim in range(rank)]
            for dims, rank in zip(self._dims, self._ranks, strict=True)
        ]

    def choose(self, proposed: Sequence[xla.HloSharding | None]) -> list[xla.HloSharding]:
        grid = self._grid(proposed)
        arrays = zip(self._dims, self._ranks, strict=True)
        return [xla.from_tiles(_tiles(grid, dims, rank)) for dims, rank in arrays]

    def lower(self, proposed: Sequence[xla.HloSharding | None]) -> xla.Module:
        return self._module(self._grid(proposed))

    def _grid(self, proposed: Sequence[xla.HloSharding | None]) -> np.ndarray:
        """That of the array whose rows are cut finest, since others reach it by slicing."""
        whole = np.arange(self._count).reshape(*[1] * len(self._program.axes), 1, -1)
        return min([*self._grids(proposed), whole], key=lambda grid: grid.shape[-1])

    def _grids(self, proposed: Sequence[xla.HloSharding | None]) -> Iterator[np.ndarray]:
        for sharding, dims, rank in zip(proposed, self._dims, self._ranks, strict=True):
            if (tiles := xla.tiles(sharding, rank)) is not None:
                even = [
                    dim if dim is not None and axis.size and not axis.size % tiles.shape[dim] else None
                    for dim, axis in zip(dims, self._program.axes, strict=True)
                ]
                yield _arranged(tiles, [*even, rank])

    def _module(self, grid: np.ndarray) -> xla.Module:
        identity = grid.shape, grid.tobytes()
        if identity not in self._modules:
            specs = list(self._program.inputs)
            for axis, count in zip(self._program.axes, grid.shape, strict=False):
                specs = resized(specs, axis.inputs, axis.size // count)
            self._modules[identity] = xla.lower_per_device(
                lambda *operands: _run_shard(self._primitive, self._program, grid, operands),
                [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs],
                self._platform,
                self._count,
                self._x64,
            )
        return self._modules[identity]


def _arranged(devices: np.ndarray, order: Sequence[int | None]) -> np.ndarray:
    """These dimensions, with one of size 1 for each None, and then all the others as one."""
    taken = [dim for dim in order if dim is not None]
    moved = np.moveaxis(devices, taken, range(len(taken)))
    return moved.reshape(*(1 if dim is None else devices.shape[dim] for dim in order), -1)


def _tiles(grid: np.ndarray, dims: list[int | None], rank: int) -> np.ndarray:
    order = [dims.index(dim) if dim in dims else None for dim in range(rank)]
    return _arranged(grid, [*order, len(dims)])


def _run_shard(
    primitive: Primitive, program: Program, grid: np.ndarray, operands: Sequence[Any]
) -> list[Any]:
    sizes = tuple(a.size // count for a, count in zip(program.axes, grid.shape, strict=False))
    shard, specs = program.shard(sizes), list(program.outputs)
    for axis, size in zip(program.axes, sizes, strict=True):
        specs = resized(specs, axis.outputs, size)
    operands = [x.reshape(spec.shape) for x, spec in zip(operands, shard.inputs, strict=True)]
    if program.source.options.has_side_effect:
        results = _run_once(primitive, shard, grid, _with_shards_key(program, grid, operands))
    else:
        results = primitive.bind(*operands, program=shard)
    results = [x.reshape(spec.shape) for x, spec in zip(results, specs, strict=True)]
    for position, axis in enumerate(program.axes):
        for i in axis.summed:
            results[i] = _summed(results[i], grid, position)
    return results


def _run_once(
    primitive: Primitive, shard: Program, grid: np.ndarray, operands: Sequence[Any]
) -> list[Any]:
    """On the first of a shard's replicas, which hands the results to the others."""

    def run() -> list[Any]:
        return primitive.bind(*operands, program=shard)

    if grid.shape[-1] == 1:
        return run()
    # Adding it changes nothing, not even the sign of a zero.
    nothing = [jnp.full(spec.shape, -0.0, spec.dtype) for spec in shard.outputs]
    results = jax.lax.cond(_position(grid, -1) == 0, run, lambda: nothing)
    return [_summed(result, grid, -1) for result in results]


def _with_shards_key(program: Program, grid: np.ndarray, operands: list[Any]) -> list[Any]:
    """Code with side effects has no backward pass to agree with, and so no blocks."""
    root = program.root
    if root.body.has_key and root.batch:
        at = root.body.weight_count
        operands[at] = varied(operands[at], _position(grid, len(program.axes) - 1))
    return operands


def _position(grid: np.ndarray, dim: int) -> Any:
    """Where this device is along one dimension of the grid."""
    positions = np.unravel_index(np.argsort(grid, axis=None), grid.shape)[dim]
    return jnp.asarray(positions, np.int32)[jax.lax.axis_index(xla.DEVICES)]


def _summed(array: Any, grid: np.ndarray, dim: int) -> Any:
    if grid.shape[dim] == 1:
        return array
    groups = np.moveaxis(grid, dim, -1).reshape(-1, grid.shape[dim]).tolist()
    return jax.lax.psum(array, xla.DEVICES, axis_index_groups=groups).astype(array.dtype)
