"""The table of rules: JAX functions for the operators that are not worth decomposing further.

A rule names the arguments that it reads as the operator's schema does, with `x` for `self` and
`input`. One that is given an argument it has not named, at other than its default, is not used.
Its results are converted to the traced dtypes and given the traced axes of size 1. None stands
for a result that only another rule would be handed, and which that rule does not read.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxtorch_prim._compat.torch_operators import OpOverload, schema
from jaxtorch_prim.backends.stablehlo.arrays import Array, Struct, opmath
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import map_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

# The traced results already show the effect of these, if they have any on values.
_IMPLIED = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"),
    *("size", "keepdim", "output_mask", "out_int32", "half_to_float", "sparse_grad"),
}
_RENAMED = {"self": "x", "input": "x", "from": "low", "to": "high"}


class NoTranslation(Exception):
    """The node stays a call into libtorch."""


@dataclasses.dataclass
class RuleContext:
    """What a rule gets if it names the parameter `call`."""

    op: OpOverload
    arguments: dict[str, Any]
    # The first result's shape and dtype.
    out: Struct
    # `require(holds, message)` fails the call, where torch would raise.
    require: Callable[[Any, str], None]
    # `torch(function, *args)` translates torch code that is applied to JAX arrays.
    torch: Callable[..., Any]
    # For a random operator: a uint64 from the call's key and the draw's number.
    seed: Array | None
    # Whether the first operand was traced as contiguous.
    is_contiguous: bool
    # The positions of the results that nothing reads.
    unread: frozenset[int]
    # What it is being lowered for.
    platforms: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # Whether it gets 16-bit floats as float32, as torch's kernels do.
    widens: bool
    # For a backward kernel whose libtorch version would read what the forward rule left out.
    is_needed: bool = False

    def __call__(self, call: RuleContext) -> Any:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        given = {"call": call} if "call" in parameters else {}
        for argument in schema(call.op).arguments:
            name = _RENAMED.get(argument.name, argument.name)
            value = call.arguments[name]
            if name in parameters or takes_all:
                given[name] = map_leaves(_widened, value, jax.Array) if self.widens else value
            elif name not in _IMPLIED and value is not None and not _is_default(argument, value):
                raise NoTranslation(f"no rule takes {name}")
        try:
            return self.function(**given)
        except Exception as error:
            if not self.is_needed or isinstance(error, NoTranslation):
                raise
            raise UnsupportedCodeError(
                f"backend='xla' cannot translate {call.op}. Use 'graph'."
            ) from error


def _widened(array: Array) -> Array:
    return array.astype(opmath(array.dtype))


def _is_default(argument: Any, value: Any) -> bool:
    return not isinstance(value, jax.Array) and value == argument.default_value


RULES: dict[str, Rule] = {}


def rule(
    names: str, *, widens: bool = True, is_needed: bool = False
) -> Callable[[Function], Function]:
    """Registers a rule for these operators, each `name` or `name.overload`."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, widens, is_needed)))
        return function

    return register


def rules(table: Mapping[str, Callable[..., Any]], *, widens: bool = True) -> None:
    for names, function in table.items():
        rule(names, widens=widens)(function)


def rule_for(op: OpOverload) -> Rule | None:
    if any(argument.is_out for argument in schema(op).arguments):
        return None
    name = operator(op).name if op.namespace == "aten" else f"{op.namespace}::{operator(op).name}"
    return RULES.get(f"{name}.{schema(op).overload_name or 'default'}", RULES.get(name))


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    info = operator(op)
    return {_RENAMED.get(name, name): info.argument(name, args, kwargs) for name in info.positions}


def pulled_back(function: Callable[..., Any], cotangent: Any, *primals: Any) -> tuple[Any, ...]:
    """For a backward kernel that is the plain derivative of a forward rule."""
    return jax.vjp(function, *primals)[1](cotangent)


def transposed(function: Callable[[Array], Array], cotangent: Array, shape: Any) -> Array:
    """For the backward kernel of a linear operator, whose argument has this shape."""
    return pulled_back(function, cotangent, jnp.zeros(shape, cotangent.dtype))[0]
