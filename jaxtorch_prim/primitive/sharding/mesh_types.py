"""What JAX's types say of meshes: which one a call is on, and how Explicit axes shard it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaxtorch_prim.errors import InvalidTypeError
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.programs.axes import Axis, Dims
from jaxtorch_prim.programs.program import Program

Names = tuple[Any, ...]


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    """Empty where nothing says, as under a `jit` that has only `in_shardings` to go by."""
    mesh = jax.sharding.get_abstract_mesh()
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, mesh) if mesh.empty else mesh


def device_count(mesh: AbstractMesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def free_devices(mesh: AbstractMesh) -> int:
    """Inside `shard_map`, only the axes that it leaves to the compiler count."""
    return device_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes))


def entries(aval: Any) -> list[Names]:
    """The Explicit mesh axes that shard each dimension."""
    found = aval.sharding.spec.partitions
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in found]


def is_sharded(aval: Any) -> bool:
    return any(entries(aval))


def result_shardings(program: Program, avals: Sequence[Any]) -> list[NamedSharding]:
    """Rows are sharded as in the operands, and all else is replicated."""
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return [NamedSharding(mesh, jax.P())] * len(program.outputs)
    if (aval := unshardable(program.axes, avals)) is not None:
        raise _cannot_shard(program, aval)
    return row_shardings(program, avals)


def unshardable(axes: Sequence[Axis], avals: Sequence[Any]) -> Any:
    """Returns an operand that an Explicit axis shards in another way than by rows, or None."""
    mesh = mesh_of(avals)
    for i, aval in enumerate(avals if mesh.explicit_axes else ()):
        rows = {axis.inputs[i] for axis in axes}
        others = (names for dim, names in enumerate(entries(aval)) if dim not in rows)
        if aval.sharding.spec.unreduced or any(device_count(mesh, names) > 1 for names in others):
            return aval
    return None


def row_shardings(program: Program, avals: Sequence[Any]) -> list[NamedSharding]:
    dims = [axis.outputs for axis in program.axes]
    specs = row_specs(program.outputs, dims, row_axes(program, avals))
    return [NamedSharding(mesh_of(avals), spec) for spec in specs]


def row_axes(program: Program, avals: Sequence[Any]) -> list[Names]:
    """The Explicit mesh axes that shard each of the program's axes."""
    chosen = []
    for axis in program.axes:
        dims = zip(avals, axis.inputs, strict=True)
        found = {entries(aval)[dim]: aval for aval, dim in dims if dim is not None}
        found.pop((), None)
        if len(found) > 1:
            raise InvalidTypeError(
                f"'{program.label}' got operands whose rows are sharded in different ways: "
                f"{' and '.join(map(str, found.values()))}. Make them agree with jax.reshard."
            )
        chosen.append(next(iter(found), ()))
    return chosen


def row_specs(arrays: Sequence[Spec], dims: Sequence[Dims], names: Sequence[Names]) -> list[Any]:
    """`dims` and `names` say where each axis is in the arrays, and what shards it."""
    specs = []
    for i, array in enumerate(arrays):
        sharded = {where[i]: mesh_axes for where, mesh_axes in zip(dims, names, strict=True)}
        specs.append(jax.P(*(sharded.get(dim) or None for dim in range(len(array.shape)))))
    return specs


def _cannot_shard(program: Program, aval: Any) -> TypeError:
    fix = "Pass data_parallel=True to make_primitive if axis 0 is a batch, call"
    if program.origin.options.data_parallel:
        fix = "data_parallel=True covers only axis 0 of arguments. Call"
    return InvalidTypeError(
        f"'{program.label}' got an operand that is sharded on an Explicit mesh axis ({aval}), and "
        f"torch code says nothing of how its results are sharded. {fix} it under jax.vmap or "
        "jax.shard_map, replicate the operand with jax.reshard, or use backend='xla'."
    )


def as_cotangent(array: Any, primal: Any) -> Any:
    """An operand may have rows that are not sharded, where its gradient's are."""
    spec, found = primal.sharding.spec, jax.typeof(array).sharding
    if not found.mesh.explicit_axes:
        return array
    wanted = jax.P(*spec.partitions, unreduced=spec.reduced | spec.unreduced)
    return array if found.spec == wanted else jax.reshard(array, NamedSharding(found.mesh, wanted))
