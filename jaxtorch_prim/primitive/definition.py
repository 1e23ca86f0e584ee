"""Makes one wrapped function's primitive, and registers its rules."""

import collections
import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtorch_prim._compat.jax_rules import (
    forget_rules,
    register_dead_code_rule,
    register_linearization,
    register_tool_rules,
)
from jaxtorch_prim.errors import DerivativeError
from jaxtorch_prim.primitive import autodiff
from jaxtorch_prim.primitive.batching import batching_rule
from jaxtorch_prim.primitive.binding import abstract_eval, with_any_sharding
from jaxtorch_prim.primitive.sharding.partitioning import partitioned
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.programs.program import Program

_COMPILED_LIMIT = 256
_lowered = contextvars.ContextVar[list[Program] | None]("lowered", default=None)


class Definition:
    """Owns what un-jitted calls have compiled.

    JAX's global tables hold the primitive, so neither it nor a rule may hold this strongly.
    """

    def __init__(self, options: Options) -> None:
        self.primitive = primitive = Primitive(f"torch_{options.name}")
        self._compiled: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(_run, primitive, weakref.ref(self)))
        primitive.def_effectful_abstract_eval(abstract_eval)
        ad.primitive_jvps[primitive] = functools.partial(autodiff.jvp_rule, primitive)
        ad.primitive_transposes[primitive] = functools.partial(autodiff.transpose_rule, primitive)
        register_linearization(primitive, functools.partial(autodiff.linearize_rule, primitive))
        batching.fancy_primitive_batchers[primitive] = functools.partial(batching_rule, primitive)
        register_dead_code_rule(primitive, autodiff.dce_rule)
        register_tool_rules(primitive, _refuse_jet)
        for platform in options.backend.platforms:
            rule = partitioned(primitive, functools.partial(options.backend.lower, platform))
            mlir.register_lowering(primitive, functools.partial(_lower, rule), platform)
        # Every program holds the options, so the rules last as long as any jaxpr needs them.
        weakref.finalize(options, forget_rules, primitive).atexit = False

    def compiled(self, program: Program, *, for_debugging: bool = False) -> Any:
        """Returns the jitted call of this program, or of an earlier one with the same graph."""
        key = program.graph_key(), for_debugging
        # Never taken out to be put back: another thread would miss it, and compile again.
        owner, function = self._compiled.get(key, (None, None))
        if owner is None or (owner is not program and owner.origin.versions.change()):
            function = _jit(self.primitive, program)
            self._compiled[key] = program, function
            if len(self._compiled) > _COMPILED_LIMIT:
                self._compiled.popitem(last=False)
        with contextlib.suppress(KeyError):  # Another thread has just evicted it.
            self._compiled.move_to_end(key)
        return function


@contextlib.contextmanager
def lowered_programs() -> Iterator[list[Program]]:
    """Yields a list, which gains each program that this thread lowers."""
    programs: list[Program] = []
    token = _lowered.set(programs)
    try:
        yield programs
    finally:
        _lowered.reset(token)


def _lower(rule: Callable[..., Any], context: Any, *operands: Any, program: Program) -> Any:
    if (programs := _lowered.get()) is not None:
        programs.append(program)
    return rule(context, *operands, program=program)


def _jit(primitive: Primitive, program: Program) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        return with_any_sharding(lambda xs: primitive.bind(*xs, program=program), program, operands)

    call.__name__ = call.__qualname__ = primitive.name
    return jax.jit(call)


def _run(
    primitive: Primitive, owner: "weakref.ref[Definition]", *operands: Any, program: Program
) -> Any:
    definition = owner()
    config: Any = jax.config
    is_debugging = config.jax_debug_nans or config.jax_debug_infs
    # On a NaN, `jit` runs the primitive on its own to find the cause, and cannot be entered again.
    if definition is None:
        function = _jit(primitive, program)
    else:
        function = definition.compiled(program, for_debugging=bool(is_debugging))
    if not (config.jax_disable_jit or is_debugging):
        return function(*operands)
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = function(*operands)
    for kind, is_wanted in (("nan", config.jax_debug_nans), ("inf", config.jax_debug_infs)):
        if is_wanted and any(getattr(jnp, f"is{kind}")(result).any() for result in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive.name}")
    return results


def _refuse_jet(*_: Any, program: Program) -> NoReturn:
    raise DerivativeError(
        f"jax.experimental.jet has no rule for the torch code '{program.label}'. Nest jax.jvp."
    )
