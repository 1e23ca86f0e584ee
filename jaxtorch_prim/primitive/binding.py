"""Binding the primitive, and the types of its results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxtorch_prim._compat.jax_internals import SIDE_EFFECT, match_varying_axes, result_avals
from jaxtorch_prim.programs.program import Derived, Program, pick


def bind(primitive: Primitive, program: Program, operands: Sequence[Any]) -> list[jax.Array]:
    if not jax.sharding.get_abstract_mesh().empty:
        # Under shard_map, the transpose of this is what sums a replicated weight's gradient.
        operands = match_varying_axes(*operands)
    return primitive.bind(*operands, program=program)


def bind_derived(
    primitive: Primitive, derived: Derived, inputs: Sequence[Any], vectors: Sequence[Any]
) -> list[jax.Array]:
    return bind(primitive, derived.program, [*pick(inputs, derived.kept), *vectors])


def abstract_eval(*avals: Any, program: Program) -> tuple[list[Any], frozenset[Any]]:
    for aval in avals:
        if any(axis is not None for axis in aval.sharding.spec):
            raise TypeError(
                f"'{program.label}' got an operand that is sharded on an Explicit mesh axis "
                f"({aval}), and torch code says nothing of how its results are sharded. Call it "
                "inside jax.shard_map, or replicate the operand with jax.reshard."
            )
    results = result_avals([(s.shape, jnp.dtype(s.dtype)) for s in program.outputs], avals)
    return results, frozenset([SIDE_EFFECT] if program.source.options.has_side_effect else [])
