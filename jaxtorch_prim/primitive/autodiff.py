"""The rules for differentiation, transposition and dead code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad

from jaxtorch_prim.primitive.binding import bind_derived, rebind
from jaxtorch_prim.primitive.sharding import blocks
from jaxtorch_prim.primitive.sharding.mesh_types import as_cotangent
from jaxtorch_prim.programs.program import Derived, Indices, Program, pick


def _where(flags: Sequence[bool]) -> Indices:
    return tuple(i for i, flag in enumerate(flags) if flag)


def _differentiated(program: Program, nonzero: Sequence[bool]) -> tuple[Indices, Indices]:
    """The inputs that have tangents, and the outputs that get them."""
    caches = set(program.residual_inputs)
    wrt = tuple(i for i in _where(nonzero) if program.inputs[i].is_inexact and i not in caches)
    if not wrt:
        return (), ()
    program.check_differentiable()
    return wrt, program.outputs_with_tangents(wrt)


def _with_zeros(avals: Sequence[Any], of: Indices, tangents: Sequence[Any]) -> list[Any]:
    given = dict(zip(of, tangents, strict=True))
    return [given[i] if i in given else ad.Zero(a.to_tangent_aval()) for i, a in enumerate(avals)]


def jvp_rule(
    primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], *, program: Program
) -> tuple[list[Any], list[Any]]:
    wrt, of = _differentiated(program, [type(tangent) is not ad.Zero for tangent in tangents])
    jvp: Derived | None
    if of and _hands_over_tape(program):
        forward, jvp = program.linearize(wrt, of)
        outputs, count = rebind(primitive, forward, primals), len(program.outputs)
        results, saved = outputs[:count], outputs[count:]
    else:
        results = saved = rebind(primitive, program, primals)
        jvp = program.jvp_from_results(wrt, of) if of else None
    pushed = bind_derived(primitive, jvp, [*primals, *saved], pick(tangents, wrt)) if jvp else []
    return results, _with_zeros([*map(jax.typeof, results)], of, pushed)


def _hands_over_tape(program: Program) -> bool:
    """Whether the value's call runs Python, whose tape spares the tangents a forward pass."""
    root, backend = program.root, program.origin.options.backend
    # A ticket has no rows, so it cannot be cut into the shards of a data-parallel batch.
    return root.batch is None and (not backend.runs_graphs or root.trace().graph is None)


def linearize_rule(
    primitive: Primitive, nonzero: Sequence[bool], *primals: Any, program: Program
) -> tuple[list[Any], list[bool], list[Any], Callable[..., list[Any]]]:
    wrt, of = _differentiated(program, nonzero)
    if not of:
        cut, forward, jvp = blocks.WHOLE, program, None
    else:
        cut, forward, jvp = blocks.linearize(program, primals, wrt, of)
    inputs, count = range(len(primals)), len(program.outputs)
    outputs = rebind(primitive, forward, cut.split(primals, inputs))
    results, residuals = cut.merge(outputs[:count], range(count)), outputs[count:]
    avals = [*map(jax.typeof, results)]

    def linear(saved: Sequence[Any], *tangents: Any) -> list[Any]:
        if jvp is None:
            return _with_zeros(avals, (), [])
        saved = [*cut.split(saved[: len(inputs)], inputs), *saved[len(inputs) :]]
        vectors = cut.split([ad.instantiate_zeros(t) for t in pick(tangents, wrt)], wrt)
        return _with_zeros(avals, of, cut.merge(bind_derived(primitive, jvp, saved, vectors), of))

    with_tangents = set(of)
    return results, [i in with_tangents for i in range(count)], [*primals, *residuals], linear


def transpose_rule(
    primitive: Primitive, cotangents: Sequence[Any], *operands: Any, program: Program
) -> list[Any]:
    linear = _where([ad.is_undefined_primal(operand) for operand in operands])
    of = _where([type(cotangent) is not ad.Zero for cotangent in cotangents])
    if not of:
        return [None] * len(operands)
    program.root.check_differentiable()
    pulled = bind_derived(primitive, program.transpose(linear, of), operands, pick(cotangents, of))
    given = {i: as_cotangent(x, operands[i].aval) for i, x in zip(linear, pulled, strict=True)}
    return [given.get(i) for i in range(len(operands))]


def dce_rule(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    program: Program = equation.params["program"]
    if all(used) or program.origin.options.has_side_effect:
        return [True] * len(equation.invars), equation
    if not any(used) and not program.has_guessed_shapes:
        return [False] * len(equation.invars), None
    keep = _where(used)
    smaller = equation.replace(
        outvars=list(pick(equation.outvars, keep)), params={"program": program.select(keep)}
    )
    return [True] * len(equation.invars), smaller
