"""Registers the rules that the package can do without, and whose signatures JAX keeps changing.

Each known signature is tried once on a primitive of no consequence. If none works, the rule is
left out. JAX then derives reverse mode from the JVP, and keeps a call's unused results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from jaxtorch_prim._compat.lookup import optional, works

Rule = Callable[..., Any]

_linearizations = optional("jax._src.interpreters.ad:primitive_linearizations")
_lowerings = optional("jax.interpreters.mlir:_lowerings")
_platform_lowerings = optional("jax.interpreters.mlir:_platform_specific_lowerings")
_jet_rules = optional("jax.experimental.jet:jet_rules")
_checkify_rules = optional("jax._src.checkify:error_checks")
_check_for_nan = optional("jax._src.checkify:nan_error_check")
_SCALAR = jax.ShapeDtypeStruct((), np.float32)


def register_linearization(primitive: Primitive, rule: Rule) -> None:
    """Registers `rule(nonzero, *primals, **params) -> (results, nonzero, residuals, linear)`.

    It is the only hook that tells reverse mode from forward mode. Without it, the backward pass
    repeats the forward pass.
    """
    if adapt := _linearization_adapter():
        _linearizations[primitive] = functools.partial(adapt, rule)


def register_dead_code_rule(primitive: Primitive, rule: Rule) -> None:
    """Registers `rule(used_results, equation) -> (used_operands, equation)`."""
    if _dead_code_rule_works():
        partial_eval.dce_rules[primitive] = functools.partial(_dead_code, rule)


def register_tool_rules(primitive: Primitive, jet_rule: Rule) -> None:
    """Has `checkify` look for NaN in the results, as it does for JAX's own operators."""
    if _checkify_rules is not None and _check_for_nan:
        _checkify_rules[primitive] = functools.partial(_check_for_nan, primitive)
    if _jet_rules is not None:
        _jet_rules[primitive] = jet_rule


def forget_rules(primitive: Primitive) -> None:
    """Takes a primitive out of JAX's global tables, which would otherwise grow for ever."""
    tables: list[Any] = [
        ad.primitive_jvps,
        ad.primitive_transposes,
        batching.fancy_primitive_batchers,
        partial_eval.dce_rules,
        _linearizations,
        _jet_rules,
        _checkify_rules,
        _lowerings,
        *(_platform_lowerings or {}).values(),
    ]
    for table in filter(None, tables):
        table.pop(primitive, None)


def _plain_residuals(rule: Rule, _is_vjp: bool, *args: Any, **params: Any) -> Any:
    """JAX 0.10."""
    return rule(*args, **params)


def _structured_residuals(rule: Rule, _is_vjp: bool, *args: Any, **params: Any) -> Any:
    """JAX 0.11 added a second kind of residual, of which there are none here."""
    results, nonzero, residuals, linear = rule(*args, **params)
    return results, nonzero, residuals, None, lambda saved, _, *tangents: linear(saved, *tangents)


def _dead_code(rule: Rule, used: list[bool], *rest: Any) -> Any:
    """JAX 0.12 passes the operands' liveness before the equation."""
    return rule(used, next(item for item in rest if isinstance(item, JaxprEqn)))


def _probe_primitive() -> Primitive:
    primitive = Primitive("probe")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *avals: list(avals))
    return primitive


@functools.cache
def _linearization_adapter() -> Rule | None:
    def fits(adapt: Rule) -> Rule | None:
        primitive = _probe_primitive()
        seen: list[Any] = []

        def linear(saved: Sequence[Any], *tangents: Any) -> list[Any]:
            seen.append((len(saved), len(tangents)))
            return [tangents[0] * saved[0], ad.Zero(jax.typeof(saved[0]))]

        def rule(nonzero: Sequence[bool], *primals: Any) -> Any:
            seen.append((list(nonzero), len(primals)))
            return primitive.bind(*primals), [True, False], [primals[0]] * 3, linear

        def gradient(x: Any, y: Any) -> Any:
            return jax.grad(lambda x: primitive.bind(x, y)[0])(x)

        _linearizations[primitive] = functools.partial(adapt, rule)
        try:
            jax.make_jaxpr(gradient)(_SCALAR, _SCALAR)
        finally:
            forget_rules(primitive)
        return adapt if seen == [([True, False], 2), (3, 2)] else None

    adapters = _structured_residuals, _plain_residuals
    return works("linearization rules", *(functools.partial(fits, adapt) for adapt in adapters))


@functools.cache
def _dead_code_rule_works() -> bool:
    def drops_a_result() -> bool:
        primitive = _probe_primitive()

        def rule(used: list[bool], equation: JaxprEqn) -> Any:
            kept = [var for var, is_used in zip(equation.outvars, used, strict=True) if is_used]
            return [True, True], equation.replace(outvars=kept)

        jaxpr = jax.make_jaxpr(primitive.bind)(_SCALAR, _SCALAR).jaxpr
        partial_eval.dce_rules[primitive] = functools.partial(_dead_code, rule)
        try:
            (equation,) = partial_eval.dce_jaxpr(jaxpr, [False, True])[0].eqns
        finally:
            forget_rules(primitive)
        return equation.outvars == jaxpr.eqns[0].outvars[1:]

    return bool(works("dead-code rules", drops_a_result))
