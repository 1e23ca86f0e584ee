"""Random operators, drawn with `jax.random` from the call's key and the draw's number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, is_inexact, opmath
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule, rules


def _draw(call: RuleContext, distribution: Callable[..., Array]) -> Array:
    dtype = opmath(call.out.dtype) if is_inexact(call.out) else jnp.float32
    return distribution(call.key, call.out.shape, dtype)


@rule("rand rand_like uniform uniform_")
def _uniform(call: RuleContext, x: Any = None, low: float = 0.0, high: float = 1.0) -> Array:
    def drawn(key: Array, shape: Any, dtype: Any) -> Array:
        return jax.random.uniform(key, shape, dtype, low, high)

    # Rounding to a shorter dtype must not reach the open end.
    values = convert(_draw(call, drawn), call.out.dtype)
    return jnp.where(values == convert(high, values.dtype), convert(low, values.dtype), values)


@rule("randn randn_like normal normal_ normal_functional")
def _normal(call: RuleContext, x: Any = None, mean: Any = 0.0, std: Any = 1.0) -> Array:
    if isinstance(std, jax.Array):
        call.require(std >= 0, "torch.normal got a standard deviation that is negative.")
    return mean + std * _draw(call, jax.random.normal)


@rule("bernoulli bernoulli_")
def _bernoulli(call: RuleContext, x: Array, p: Any = None) -> Array:
    p = x if p is None else p
    if isinstance(p, jax.Array):
        call.require((p >= 0) & (p <= 1), "torch.bernoulli got a probability outside [0, 1].")
    return jax.random.uniform(call.key, call.out.shape, jnp.float32) < p  # type: ignore[arg-type]


@rule("native_dropout")
def _dropout(call: RuleContext, x: Array, p: float, train: bool | None) -> tuple[Array, Any]:
    if train is False:
        return x, True
    kept = _bernoulli(call, x, 1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@rule("randint randint_like random_")
def _randint(call: RuleContext, x: Any = None, low: int = 0, high: Any = None) -> Array:
    if high is None:
        # Up to where the dtype stops holding every integer.
        dtype = call.out.dtype
        if is_inexact(call.out):
            high = 2 ** (jnp.finfo(dtype).nmant + 1) + 1
        else:
            high = 2 if dtype == jnp.bool_ else min(jnp.iinfo(dtype).max + 1, 2**63 - 1)
    return jax.random.randint(call.key, call.out.shape, low, high, jnp.int64)  # type: ignore[arg-type]


@rule("multinomial")
def _multinomial(call: RuleContext, x: Array, num_samples: int, replacement: bool) -> Array:
    valid = (jnp.isfinite(x) & (x >= 0)).all() & (x.sum(-1) > 0).all()
    call.require(valid, "torch.multinomial got weights that are negative, not finite, or all zero.")
    assert call.key is not None
    if not replacement:
        return lax.top_k(jnp.log(x) + jax.random.gumbel(call.key, x.shape, x.dtype), num_samples)[1]
    totals = jnp.cumsum(x, -1)
    points = (1 - jax.random.uniform(call.key, call.out.shape, x.dtype)) * totals[..., -1:]
    return jnp.vectorize(jnp.searchsorted, signature="(n),(m)->(m)")(totals, points)


@rule("poisson")
def _poisson(call: RuleContext, x: Array) -> Array:
    call.require(x >= 0, "torch.poisson got a rate that is negative or NaN.")
    assert call.key is not None
    return jax.random.poisson(call.key, jnp.where(x >= 0, x, 0))


@rule("rrelu_with_noise")
def _rrelu(
    call: RuleContext, x: Array, noise: Array, lower: float, upper: float, training: bool
) -> tuple[Array, Array]:
    if not training:
        return jnp.where(x > 0, x, x * (lower + upper) / 2), noise
    slopes = jnp.where(x > 0, 1, _uniform(call, x, lower, upper))
    return x * slopes, slopes


rules(
    {
        "randperm": lambda call, n: jax.random.permutation(call.key, n),
        "exponential exponential_": lambda call, x, lambd: (
            jnp.maximum(_draw(call, jax.random.exponential), 2**-25) / lambd
        ),
        "cauchy cauchy_": lambda call, x, median, sigma: (
            median + sigma * _draw(call, jax.random.cauchy)
        ),
        "log_normal log_normal_": lambda call, x, mean, std: jnp.exp(_normal(call, x, mean, std)),
        "geometric geometric_": lambda call, x, p: jax.random.geometric(call.key, p, x.shape),
        "_standard_gamma": lambda call, x: jnp.maximum(
            jax.random.gamma(call.key, x, dtype=x.dtype), jnp.finfo(x.dtype).tiny
        ),
    }
)
