"""Reductions, running reductions and softmax."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, along, axes, convert, is_complex, opmath
from jaxtorch_prim.backends.stablehlo.rules.elementwise import divide
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, RuleContext, rule, rules

# Such as the coordinates of a point.
_SHORT_AXIS = 4


def _accumulable(call: RuleContext, x: Array) -> Array:
    return convert(convert(x, call.out.dtype), opmath(call.out.dtype))


def _accumulating(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda call, x, dim=None: function(_accumulable(call, x), axes(x, dim))


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda call, x, dim: function(*along(_accumulable(call, x), dim))


def _sum(x: Array, over: tuple[int, ...]) -> Array:
    """XLA fuses a sum of slices with the code around it, and runs a reduction on its own."""
    size = x.shape[over[0]] if len(over) == 1 else None
    if not isinstance(size, int) or not 1 < size <= _SHORT_AXIS or x.dtype == jnp.bool_:
        return x.sum(over)
    return sum(jnp.unstack(x, axis=over[0]), jnp.zeros((), x.dtype))


def _mean(x: Array, over: tuple[int, ...]) -> Array:
    return divide(_sum(x, over), convert(math.prod(x.shape[i] for i in over), x.dtype))


@rule("var_mean.correction")
def _variance_and_mean(x: Array, dim: Any, correction: float | None) -> tuple[Array, Array]:
    over = axes(x, dim)
    mean = jnp.expand_dims(_mean(x, over), over)
    freedom = math.prod(x.shape[i] for i in over) - (1 if correction is None else correction)
    deviations = x - mean
    return (deviations * deviations.conj()).real.sum(over) / max(freedom, 0), mean


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim: find(x) if dim is None else find(*along(x, dim))


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array]) -> Callable[..., Any]:
    return lambda x, dim: (reduce(*along(x, dim)), find(*along(x, dim)))


def _running_extreme(beats: Callable[[Array, Array], Array]) -> Callable[..., Any]:
    def later_unless_beaten(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        keep = (beats(a[0], b[0]) | jnp.isnan(a[0])) & ~jnp.isnan(b[0])
        return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])

    def scan(x: Array, dim: int) -> Any:
        x, dim = along(x, dim)
        positions = lax.broadcasted_iota(jnp.int32, x.shape, dim)
        return lax.associative_scan(later_unless_beaten, (x, positions), axis=dim)

    return scan


def _running_logsumexp(x: Array, dim: int) -> Array:
    """In double precision, as torch's is: its derivative takes differences of large results."""
    if is_complex(x):
        raise NoTranslation("JAX's complex logaddexp treats infinities differently")
    return lax.associative_scan(jnp.logaddexp, x.astype(jnp.float64), axis=dim)


def _truth(reduce: Callable[..., Array]) -> Callable[..., Array]:
    # Here an empty list of axes means none.
    return lambda x, dim=None: reduce(x != 0, () if dim == [] else axes(x, dim))


@rule("_softmax")
def softmax(x: Array, dim: int) -> Array:
    x, dim = along(x, dim)
    powers = jnp.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


@rule("_log_softmax")
def _log_softmax(x: Array, dim: int) -> Array:
    x, dim = along(x, dim)
    shifted = x - x.max(dim, keepdims=True)
    return shifted - jnp.log(jnp.exp(shifted).sum(dim, keepdims=True))


rules(
    {
        "sum": _accumulating(_sum),
        "prod": _accumulating(jnp.prod),
        "mean": _accumulating(_mean),
        "var.correction": lambda x, dim, correction: _variance_and_mean(x, dim, correction)[0],
        "amax max.default": lambda x, dim=None: x.max(axes(x, dim)),
        "amin min.default": lambda x, dim=None: x.min(axes(x, dim)),
        "max.dim": _extreme(jnp.max, jnp.argmax),
        "min.dim": _extreme(jnp.min, jnp.argmin),
        "argmax": _position(jnp.argmax),
        "argmin": _position(jnp.argmin),
        "any _is_any_true": _truth(jnp.any),
        "all _is_all_true": _truth(jnp.all),
        "cumsum": _running(jnp.cumsum),
        "cumprod": _running(jnp.cumprod),
        "logcumsumexp": _running(_running_logsumexp),
        "cummax": _running_extreme(jnp.greater),
        "cummin": _running_extreme(jnp.less),
    }
)
