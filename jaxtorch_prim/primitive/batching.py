"""The rule for vmap."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxtorch_prim.primitive.binding import rebind
from jaxtorch_prim.primitive.sharding.mesh_types import free_devices, is_sharded, mesh_of
from jaxtorch_prim.programs.program import Indices, Program, pick
from jaxtorch_prim.programs.vmap import mapped, maps_sequentially


def batching_rule(
    primitive: Primitive,
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    program: Program,
) -> tuple[list[Any], list[int | None]]:
    options = program.origin.options
    batched = tuple(i for i, dim in enumerate(dims) if dim is not None)
    out_dims: list[int | None] = [0] * len(program.outputs)
    if not batched and not options.has_side_effect:
        return rebind(primitive, program, operands), [None] * len(out_dims)
    operands = [
        x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
    ]
    if maps_sequentially(options):
        # A scan would gather its rows. On a mesh, the program loops over each shard's instead.
        avals = [*map(jax.typeof, operands)]
        # It would also sum a shared operand's gradient in that operand's own precision.
        shared = (spec for i, spec in enumerate(program.inputs) if i not in batched)
        is_short = any(spec.is_inexact and jnp.dtype(spec.dtype).itemsize < 4 for spec in shared)
        is_on_one = free_devices(mesh_of(avals)) == 1 and not any(map(is_sharded, avals))
        if is_on_one and (options.has_side_effect or not is_short):
            return _sequentially(primitive, program, operands, batched, axis.size), out_dims
    elif options.vmap_method != "auto":
        others = 1 if options.vmap_method == "expand_dims" else axis.size
        if wide := program.widen(batched, axis.size, others):
            for i, rows in enumerate(wide.leading):
                if rows is not None and dims[i] is None:
                    operands[i] = jax.lax.broadcast(operands[i], (rows,))
            return rebind(primitive, wide.program, operands), out_dims
    for i in program.unbatched_residuals(batched):
        out_dims[i] = None
    return rebind(primitive, mapped(program, batched, axis.size), operands), out_dims


def _sequentially(
    primitive: Primitive, program: Program, operands: Sequence[Any], batched: Indices, size: int
) -> list[Any]:
    def step(_: None, rows: Sequence[Any]) -> tuple[None, list[Any]]:
        given = dict(zip(batched, rows, strict=True))
        return None, rebind(primitive, program, [given.get(i, x) for i, x in enumerate(operands)])

    return jax.lax.scan(step, None, pick(operands, batched), length=size)[1]
