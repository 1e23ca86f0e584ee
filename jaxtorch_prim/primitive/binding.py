"""Binding the primitive, and the types of its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxtorch_prim._compat.jax_internals import SIDE_EFFECT, match_varying_axes, result_avals
from jaxtorch_prim.primitive.sharding import blocks
from jaxtorch_prim.primitive.sharding.mesh_types import (
    mesh_of,
    result_shardings,
    row_shardings,
    unshardable,
)
from jaxtorch_prim.programs.program import Derived, Program, pick


def bind(primitive: Primitive, call: Program, operands: Sequence[Any]) -> list[jax.Array]:
    """Binds the user's own call. A rule uses `rebind`."""
    return with_any_sharding(functools.partial(_bind, primitive, call), call, operands)


def with_any_sharding(
    run: Callable[[Sequence[Any]], Any], program: Program, operands: Sequence[Any]
) -> list[jax.Array]:
    """Leaves inlined code to XLA's partitioner, where types cannot say how it is sharded."""
    avals = [*map(jax.typeof, operands)] if program.origin.options.backend.is_inlined else []
    if not avals or unshardable([program.batch] if program.batch else program.axes, avals) is None:
        return run(operands)
    mesh, shardings = mesh_of(avals), row_shardings(program, avals)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
        return automatic(list(operands))


def _bind(primitive: Primitive, call: Program, operands: Sequence[Any]) -> list[jax.Array]:
    if call.batch is None:
        return rebind(primitive, call, operands)
    layout = call.origin.layout
    # Data-parallel code updates no buffer, so they come back as they are.
    results = range(len(call.outputs) - len(layout.buffer_names))
    buffers = [jnp.asarray(operands[i]) for i in layout.buffer_inputs]
    program, cut = call.select(tuple(results)), blocks.WHOLE
    if layout.has_key:
        cut, program, operands = blocks.with_own_keys(program, operands)
    return [*cut.merge(rebind(primitive, program, operands), results), *buffers]


def rebind(primitive: Primitive, program: Program, operands: Sequence[Any]) -> list[jax.Array]:
    if not jax.sharding.get_abstract_mesh().empty:
        # Under shard_map, the transpose of this is what sums a replicated weight's gradient.
        operands = match_varying_axes(*operands)
    return primitive.bind(*operands, program=program)


def bind_derived(
    primitive: Primitive, derived: Derived, inputs: Sequence[Any], vectors: Sequence[Any]
) -> list[jax.Array]:
    return rebind(primitive, derived.program, [*pick(inputs, derived.kept), *vectors])


def abstract_eval(*avals: Any, program: Program) -> tuple[list[Any], frozenset[Any]]:
    typed = zip(program.outputs, result_shardings(program, avals), strict=True)
    results = result_avals(((s.shape, jnp.dtype(s.dtype), where) for s, where in typed), avals)
    return results, frozenset([SIDE_EFFECT] if program.origin.options.has_side_effect else [])
