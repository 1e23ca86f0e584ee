"""Arithmetic, comparisons and activations, with torch's promotion."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import (
    Array,
    convert,
    is_complex,
    is_inexact,
    opmath,
    promoted,
)
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule, rules

# A few products are many times quicker than `pow`, and err by no more units than the exponent.
_SMALL_POWERS = range(-16, 17)


def elementwise(table: Mapping[str, Callable[..., Any]]) -> None:
    """Each function takes the operator's arguments in order, all in the dtype to compute in."""

    def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda call, **arguments: function(*_common(call, *arguments.values()))

    rules({names: adapted(function) for names, function in table.items()}, widens=False)


def _angle(x: Array) -> Array:
    if is_complex(x):
        return jnp.angle(x)
    # The angle of -0.0 is pi in newer versions of torch, and 0 in older ones.
    counts_zero = bool(torch.tensor(-0.0, device="cpu").angle())
    return jnp.where(x == x, (jnp.signbit(x) if counts_zero else x < 0) * jnp.pi, x)


def _common(call: RuleContext, *operands: Any) -> list[Any]:
    dtype = call.out.dtype
    if dtype == jnp.bool_ or any(isinstance(x, jax.Array) and is_complex(x) for x in operands):
        # The result's dtype does not tell: a comparison, say, or a complex number's magnitude.
        dtype = promoted(operands[0], operands[1] if operands[1:] else operands[0])
    if call.out.dtype == jnp.bool_:
        operands = tuple(None if x is None else convert(x, dtype) for x in operands)
    return [None if x is None else convert(x, opmath(dtype)) for x in operands]


def divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a constant or broadcast `y`, and get 41 / 41 < 1."""
    return x / y if is_complex(x) else x / jnp.where(x == x, y, x)


def _truncated_quotient(x: Array, y: Array) -> Array:
    return jnp.trunc(divide(x, y)) if is_inexact(x) else lax.div(*jnp.broadcast_arrays(x, y))


def _floored_quotient(x: Array, y: Array) -> Array:
    if not is_inexact(x):
        return x // y
    rest = jnp.fmod(x, y)
    quotient = jnp.round(divide(x - rest, y) - ((rest != 0) & ((y < 0) != (rest < 0))))
    return jnp.where(y == 0, x / y, jnp.where(quotient == 0, jnp.copysign(0, x / y), quotient))


def _division(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def checked(call: RuleContext, x: Any, other: Any) -> Array:
        x, other = _common(call, x, other)
        if not is_inexact(other):
            call.require(other != 0, "An integer was divided by zero.")
        return function(x, other)

    return checked


_QUOTIENTS = {None: divide, "trunc": _truncated_quotient, "floor": _floored_quotient}


def _integer_power(base: Array, exponent: Array) -> Array:
    def step(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        total, square, bits = state
        return jnp.where(bits & 1, total * square, total), square * square, bits >> 1

    base, exponent = jnp.broadcast_arrays(base, exponent)
    start = jnp.ones_like(base), base, exponent
    total = lax.fori_loop(0, jnp.iinfo(base.dtype).bits, step, start)[0]
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, total)


@rule("pow", widens=False)
def _pow(call: RuleContext, x: Any, exponent: Any) -> Array:
    base, power = _common(call, x, exponent)
    if isinstance(exponent, (int, float)):
        if exponent in (0, 1, 2, 3) or (exponent in (-1, -2) and is_inexact(base)):
            return lax.integer_pow(base, int(exponent))
        if exponent in _SMALL_POWERS and jnp.issubdtype(base.dtype, jnp.floating):
            # The reciprocal comes first, since a power that underflows would have none.
            return lax.integer_pow(base if exponent > 0 else 1 / base, abs(int(exponent)))
        if exponent in (0.5, -0.5):
            return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
    return jnp.power(base, power) if is_inexact(base) else _integer_power(base, power)


def _logarithm(base: float) -> Callable[[Array], Array]:
    def log(x: Array) -> Array:
        y = jnp.log(x) / math.log(base)
        # Exact at the powers of the base, for code that rounds it down.
        return y if is_complex(x) else jnp.where(base ** jnp.round(y) == x, jnp.round(y), y)

    return log


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_inexact(x) else x


def _sign(x: Array) -> Array:
    return jnp.sign(x) if is_complex(x) else (x > 0).astype(int) - (x < 0)


def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else jnp.maximum(x, low)
    return x if high is None else jnp.minimum(x, high)


def _sum(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def scaled(call: RuleContext, x: Any, other: Any, alpha: Any = 1) -> Array:
        x, other = _common(call, x, other)
        return combine(x, other if alpha == 1 else other * convert(alpha, other.dtype))

    return scaled


@rule("round.decimals")
def _round(x: Array, decimals: int) -> Array:
    if not is_inexact(x):
        return x
    scale = convert(10.0 ** abs(decimals), x.dtype)
    if decimals < 0:
        return jnp.round(divide(x, scale)) * scale
    return divide(jnp.round(x * scale), scale)


def _select(call: RuleContext, condition: Array, x: Any, other: Any) -> Array:
    return jnp.where(condition, convert(x, call.out.dtype), convert(other, call.out.dtype))


def _frexp(x: Array) -> tuple[Array, Array]:
    mantissa, exponent = jnp.frexp(x)
    return mantissa, jnp.where(jnp.isfinite(x), exponent, 0)


_SAME_IN_NUMPY = """abs acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh exp expm1
    log log1p sqrt reciprocal maximum minimum fmax fmin copysign hypot signbit isnan isinf gcd
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift"""

elementwise(
    {name: getattr(jnp, name) for name in _SAME_IN_NUMPY.split()}
    | {
        "neg": jnp.negative,
        "mul": jnp.multiply,
        "eq": jnp.equal,
        "ne": jnp.not_equal,
        "lt": jnp.less,
        "le": jnp.less_equal,
        "gt": jnp.greater,
        "ge": jnp.greater_equal,
        "__lshift__": jnp.left_shift,
        "__rshift__": jnp.right_shift,
        "ceil": _rounding(jnp.ceil),
        "floor": _rounding(jnp.floor),
        "trunc": _rounding(jnp.trunc),
        "round.default": _rounding(jnp.round),
        "sign sgn": _sign,
        "angle": _angle,
        "_conj_physical": jnp.conj,
        "rsqrt": lax.rsqrt,
        "exp2": lambda x: 2.0**x,
        "log2": _logarithm(2.0),
        "log10": _logarithm(10.0),
        "sigmoid": lax.logistic,
        "relu": lambda x: jnp.maximum(x, 0),
        "clamp hardtanh": _clamp,
        "clamp_min": jnp.maximum,
        "clamp_max": jnp.minimum,
        "hardshrink_backward softshrink_backward": (
            lambda grad, x, limit: jnp.where((x >= -limit) & (x <= limit), 0, grad)
        ),
    }
)
rules(
    {
        "add": _sum(jnp.add),
        "sub": _sum(jnp.subtract),
        "div": lambda call, x, other, rounding_mode=None: _division(_QUOTIENTS[rounding_mode])(
            call, x, other
        ),
        "floor_divide": _division(_floored_quotient),
        "remainder": _division(jnp.remainder),
        "fmod": _division(jnp.fmod),
        "where.self": _select,
        "masked_fill": lambda call, x, mask, value: _select(call, mask, value, x),
        "logical_not": lambda x: x == 0,
        "logical_and": lambda x, other: (x != 0) & (other != 0),
        "logical_or": lambda x, other: (x != 0) | (other != 0),
        "logical_xor": lambda x, other: (x != 0) ^ (other != 0),
        "nextafter": lambda x, other: jnp.nextafter(x, other),
        "complex": lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
        "polar": lambda abs, angle: lax.complex(abs * jnp.cos(angle), abs * jnp.sin(angle)),
    },
    widens=False,
)
rule("frexp")(_frexp)
