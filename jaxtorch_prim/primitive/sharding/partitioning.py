"""Lowering for many devices: each runs the program for its own rows."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jaxtorch_prim._compat import jax_partitioning as xla
from jaxtorch_prim._compat.jax_internals import is_exporting, without_varying_axes
from jaxtorch_prim.primitive.sharding.mesh_types import (
    device_count,
    is_sharded,
    mesh_of,
    row_axes,
    row_specs,
)
from jaxtorch_prim.primitive.sharding.shard import NamedGrid, NumberedGrid, run_shard
from jaxtorch_prim.programs.axes import resized
from jaxtorch_prim.programs.program import Program

Rule = Callable[..., Sequence[Any]]


def partitioned(primitive: Primitive, rule: Rule) -> Rule:
    """`rule` emits code for one device, which XLA would mostly repeat on gathered operands."""

    def lower(context: mlir.LoweringRuleContext, *operands: Any, program: Program) -> Sequence[Any]:
        count, manual = xla.partitioned_devices(context)
        mesh, has_side_effect = mesh_of(context.avals_in), program.origin.options.has_side_effect
        types_tell = device_count(mesh, tuple(mesh.explicit_axes)) == count
        # An exported artefact cannot call back into Python. Nor can collectives be written from
        # a callback inside shard_map, where XLA numbers devices anew.
        if count > 1 and (types_tell or manual or is_exporting(context) or not xla.can_partition()):
            if has_side_effect or any(map(is_sharded, context.avals_in)):
                if mesh.empty:
                    mesh = AbstractMesh((count,), (xla.DEVICES,), (AxisType.Auto,))
                return _by_types(primitive, mesh, context, operands, program)
        elif count > 1 and (has_side_effect or _needs_partitioner(program, count)):
            (platform,) = context.platforms or context.module_context.platforms
            return _Partitioner(primitive, platform, program, count).emit(context, operands)
        if program.origin.options.data_parallel and _maps_one_row(program):
            return _untyped(mlir.lower_fun(as_only_shard), context, operands, program)
        return _untyped(rule, context, operands, program)

    def as_only_shard(*arrays: Any, program: Program) -> list[Any]:
        return run_shard(primitive, program, NamedGrid([()] * (len(program.axes) + 1)), *arrays)

    return lower


def _needs_partitioner(program: Program, devices: int) -> bool:
    if not program.origin.options.backend.lowers_repeatably and xla.may_skip_compilation():
        # The shards' programs could not be prepared ahead, under the keys that XLA has cached.
        return False
    return len(_shard_counts(program, devices)) > 1


def _maps_one_row(program: Program) -> bool:
    """As over the single block of a mesh of one device, which needs no batching."""
    sizes = tuple(axis.size for axis in program.axes)
    return 1 in sizes and program.shard(sizes) is not program


def _untyped(
    rule: Rule, context: mlir.LoweringRuleContext, operands: Sequence[Any], program: Program
) -> Sequence[Any]:
    """Shows `rule` Explicit axes as Auto ones, so that it need not know of meshes."""
    mesh = mesh_of([*context.avals_in, *context.avals_out])
    if not mesh.explicit_axes:
        return rule(context, *operands, program=program)
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    avals_in, avals_out = (
        [aval.update(sharding=jax.NamedSharding(auto, jax.P())) for aval in avals]
        for avals in (context.avals_in, context.avals_out)
    )
    with jax.sharding.use_abstract_mesh(auto):
        untyped = context.replace(avals_in=avals_in, avals_out=avals_out)
        results = rule(untyped, *operands, program=program)
    return _held_to_types(context, results)


def _held_to_types(context: mlir.LoweringRuleContext, results: Sequence[Any]) -> list[Any]:
    typed = zip(results, context.avals_out, strict=True)
    return [xla.constrain_to_type(context, result, aval) for result, aval in typed]


def _by_types(
    primitive: Primitive,
    mesh: AbstractMesh,
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    program: Program,
) -> Sequence[Any]:
    """Shards rows on the Explicit axes that their types name, and gathers them on Auto axes."""
    names = row_axes(program, context.avals_in)
    free = (*mesh.explicit_axes, *mesh.auto_axes)
    grid = NamedGrid([*names, tuple(name for name in free if name not in sum(names, ()))])
    inputs = row_specs(program.inputs, [axis.inputs for axis in program.axes], names)
    per_shard = jax.shard_map(
        functools.partial(run_shard, primitive, program, grid),
        mesh=mesh,
        in_specs=tuple(inputs),
        out_specs=row_specs(program.outputs, [axis.outputs for axis in program.axes], names),
        axis_names=set(free),
        check_vma=False,
    )

    def call(*arrays: Any) -> Any:
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in inputs)
        return per_shard(*(jax.reshard(arrays, shardings) if mesh.explicit_axes else arrays))

    # The enclosing shard_map has checked them already.
    unvarying = context.replace(avals_in=[*map(without_varying_axes, context.avals_in)])
    return mlir.lower_fun(call)(unvarying, *operands)


def _shard_counts(program: Program, devices: int) -> list[tuple[int, ...]]:
    """Each way to cut the program's axes evenly on so many devices, the finest last."""
    limits = (math.gcd(axis.size, devices) if axis.size else 1 for axis in program.axes)
    divisors = ([n for n in range(1, limit + 1) if limit % n == 0] for limit in limits)
    fitting = (c for c in itertools.product(*divisors) if devices % math.prod(c) == 0)
    return sorted(fitting, key=lambda counts: (math.prod(counts), counts[::-1]))


class _Partitioner:
    """Answers XLA once it knows the shardings. A grid holds device numbers, as in `Grid`."""

    def __init__(self, primitive: Primitive, platform: str, program: Program, count: int) -> None:
        self._primitive, self._platform, self._program = primitive, platform, program
        self._count = count
        self._ranks = [len(spec.shape) for spec in (*program.inputs, *program.outputs)]
        # For each operand and result, where it has each axis.
        by_axis = [axis.inputs + axis.outputs for axis in program.axes]
        self._dims = [[dims[i] for dims in by_axis] for i in range(len(self._ranks))]
        # They keep the shards' programs published.
        self._modules: dict[Any, xla.Module] = {}

    def emit(self, context: mlir.LoweringRuleContext, operands: Sequence[Any]) -> list[Any]:
        factors = [
            [f"rows_{dims.index(dim)}" if dim in dims else None for dim in range(rank)]
            for dims, rank in zip(self._dims, self._ranks, strict=True)
        ]
        has_side_effect = self._program.origin.options.has_side_effect
        results = xla.emit(context, operands, self, self._key(), factors, has_side_effect)
        return _held_to_types(context, results)

    def _key(self) -> str:
        """The same in any process. Also reports a shard's errors before XLA is in the way."""
        options = _shard_counts(self._program, self._count)
        # An executable from elsewhere may call the program for any size of shard.
        needed = options if xla.may_skip_compilation() else options[-1:]
        grids = (np.arange(self._count).reshape(*counts, -1) for counts in needed)
        program = self._program
        parts = program.inputs, program.axes, [self._module(grid).digest for grid in grids]
        return f"{program.label}-{hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()}"

    def choose(self, proposed: Sequence[xla.HloSharding]) -> list[xla.HloSharding]:
        grid = self._grid(proposed)
        arrays = zip(self._dims, self._ranks, strict=True)
        return [xla.from_tiles(_tiles(grid, dims, rank)) for dims, rank in arrays]

    def lower(self, proposed: Sequence[xla.HloSharding]) -> xla.Module:
        return self._module(self._grid(proposed))

    def _grid(self, proposed: Sequence[xla.HloSharding]) -> np.ndarray:
        """That of the array whose rows are cut finest, since others reach it by slicing."""
        whole = np.arange(self._count).reshape(*[1] * len(self._program.axes), -1)
        return min([*self._grids(proposed), whole], key=lambda grid: grid.shape[-1])

    def _grids(self, proposed: Sequence[xla.HloSharding]) -> Iterator[np.ndarray]:
        for sharding, dims, rank in zip(proposed, self._dims, self._ranks, strict=True):
            if (tiles := xla.tiles(sharding, rank)) is not None:
                even = [
                    dim
                    if dim is not None and axis.size and not axis.size % tiles.shape[dim]
                    else None
                    for dim, axis in zip(dims, self._program.axes, strict=True)
                ]
                yield _arranged(tiles, even)

    def _module(self, grid: np.ndarray) -> xla.Module:
        identity = grid.shape, grid.tobytes()
        if identity not in self._modules:
            specs = list(self._program.inputs)
            for axis, count in zip(self._program.axes, grid.shape, strict=False):
                specs = resized(specs, axis.inputs, axis.size // count)
            self._modules[identity] = xla.lower_per_device(
                functools.partial(run_shard, self._primitive, self._program, NumberedGrid(grid)),
                specs,
                self._platform,
                self._count,
            )
        return self._modules[identity]


def _arranged(devices: np.ndarray, order: Sequence[int | None]) -> np.ndarray:
    """These dimensions, with one of size 1 for each None, and then all the others as one."""
    taken = [dim for dim in order if dim is not None]
    moved = np.moveaxis(devices, taken, range(len(taken)))
    return moved.reshape(*(1 if dim is None else devices.shape[dim] for dim in order), -1)


def _tiles(grid: np.ndarray, dims: list[int | None], rank: int) -> np.ndarray:
    order = [dims.index(dim) if dim in dims else None for dim in range(rank)]
    return _arranged(grid, order)
