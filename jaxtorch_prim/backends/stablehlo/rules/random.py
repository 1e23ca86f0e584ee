"""Random operators. The common ones follow `ir/samplers.py`, and so give the same numbers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, is_complex, is_inexact
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule
from jaxtorch_prim.ir import noise, samplers


def seed(key: Array, number: int) -> Array:
    """Returns the seed of a call's n-th draw, from the words of its key."""
    words = [*lax.bitcast_convert_type(key, jnp.uint32).astype(jnp.uint64), np.uint64(0)]
    result: Any = np.uint64(noise.salt(number))
    for low, high in zip(words[::2], words[1::2], strict=False):
        result = noise.scrambled(low ^ (high << np.uint64(32)) ^ result)
    return result


def _bits(call: RuleContext, width: int, shape: Any = None) -> Array:
    """Returns an unsigned integer for each element, as `noise.drawn` does."""
    shape = call.out.shape if shape is None else shape
    # Built from each axis's own index, which XLA can shard.
    place = jnp.zeros(shape, jnp.uint64)
    for axis, size in enumerate(shape):
        place = place * convert(size, jnp.uint64) + lax.broadcasted_iota(jnp.uint64, shape, axis)
    assert call.seed is not None
    word = place if width == 64 else place >> 1
    words = noise.scrambled((word + 1) * np.uint64(noise.STEP) + call.seed)
    return words if width == 64 else (words >> (place & 1) * 32).astype(jnp.uint32)


def _width(like: Any) -> int:
    return 64 if like.dtype in (jnp.float64, jnp.complex128) else 32


def _unit(call: RuleContext, like: Any) -> Array:
    return noise.UNIT[_width(like)](_bits(call, _width(like), like.shape))


def _signed_unit(call: RuleContext) -> Array:
    return noise.SIGNED_UNIT[_width(call.out)](_bits(call, _width(call.out)))


def _jax_key(call: RuleContext) -> Array:
    """For the distributions that are left to `jax.random`."""
    assert call.seed is not None
    words = jnp.stack([call.seed >> 32, call.seed]).astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@rule("rand rand_like uniform uniform_")
def _uniform(call: RuleContext, x: Any = None, low: float = 0.0, high: float = 1.0) -> Array:
    if is_complex(call.out):
        real = jnp.finfo(call.out.dtype).dtype
        parts = jax.random.uniform(_jax_key(call), (2, *call.out.shape), real, low, high)
        return lax.complex(*parts)
    values = convert(_unit(call, call.out) * (high - low) + low, call.out.dtype)
    # Rounding must not reach the open end.
    return jnp.where(values == convert(high, values.dtype), convert(low, values.dtype), values)


@rule("randn randn_like normal normal_ normal_functional")
def _normal(call: RuleContext, x: Any = None, mean: Any = 0.0, std: Any = 1.0) -> Array:
    call.require(std >= 0, "torch.normal got a standard deviation that is negative.")
    if is_complex(call.out):
        return mean + std * jax.random.normal(_jax_key(call), call.out.shape, call.out.dtype)
    return mean + std * math.sqrt(2) * lax.erf_inv(_signed_unit(call))


@rule("log_normal log_normal_")
def _log_normal(call: RuleContext, x: Array, mean: float, std: float) -> Array:
    return jnp.exp(_normal(call, x, mean, std))


@rule("bernoulli bernoulli_")
def _bernoulli(call: RuleContext, x: Array, p: Any = None) -> Array:
    p = x if p is None else p
    call.require((p >= 0) & (p <= 1), "torch.bernoulli got a probability outside [0, 1].")
    if isinstance(p, jax.Array):
        return noise.UNIT[_width(p)](_bits(call, _width(p))) < p
    return _bits(call, 32).astype(jnp.int64) < round(p * 2**32)


@rule("native_dropout")
def _dropout(call: RuleContext, x: Array, p: float, train: bool | None) -> tuple[Array, Any]:
    if train is False:
        return x, True
    kept = _bernoulli(call, x, 1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@rule("exponential exponential_")
def _exponential(call: RuleContext, x: Array, lambd: float) -> Array:
    call.require(lambd > 0, "exponential_ got a rate that is not positive.")
    return -jnp.log(_unit(call, call.out)) / lambd


@rule("cauchy cauchy_")
def _cauchy(call: RuleContext, x: Array, median: float, sigma: float) -> Array:
    call.require(sigma > 0, "cauchy_ got a scale that is not positive.")
    return median + sigma * jnp.tan(_signed_unit(call) * (math.pi / 2))


@rule("geometric geometric_")
def _geometric(call: RuleContext, x: Array, p: float) -> Array:
    return jnp.ceil(_exponential(call, x, -math.log1p(-p)))


@rule("randint randint_like random_")
def _randint(call: RuleContext, x: Any = None, low: int = 0, high: Any = None) -> Array:
    if high is None:
        # Up to where the dtype stops holding every integer.
        dtype = call.out.dtype
        if is_inexact(call.out):
            high = 2 ** (jnp.finfo(dtype).nmant + 1) + 1
        else:
            high = 2 if dtype == jnp.bool_ else min(jnp.iinfo(dtype).max + 1, 2**63 - 1)
    call.require(low < high, "torch.randint got an empty range.")
    if isinstance(high, int) and high - low > samplers.WIDEST_RANGE:
        return jax.random.randint(_jax_key(call), call.out.shape, low, high, jnp.int64)
    return (_bits(call, 64) % convert(high - low, jnp.uint64)).astype(jnp.int64) + low


@rule("randperm")
def _randperm(call: RuleContext, n: int) -> Array:
    return jnp.argsort(_bits(call, 64).view(jnp.int64), stable=True)


@rule("multinomial")
def _multinomial(call: RuleContext, x: Array, num_samples: int, replacement: bool) -> Array:
    valid = (jnp.isfinite(x) & (x >= 0)).all() & (x.sum(-1) > 0).all()
    call.require(valid, "torch.multinomial got weights that are negative, not finite, or all zero.")
    if not replacement and num_samples > 1:
        return lax.top_k(x / -jnp.log(_unit(call, x)), num_samples)[1]
    totals = jnp.cumsum(x.astype(jnp.float64), -1)
    points = noise.UNIT[64](_bits(call, 64)) * totals[..., -1:]
    return jnp.vectorize(jnp.searchsorted, signature="(n),(m)->(m)")(totals, points)


@rule("poisson")
def _poisson(call: RuleContext, x: Array) -> Array:
    call.require(x >= 0, "torch.poisson got a rate that is negative or NaN.")
    return jax.random.poisson(_jax_key(call), jnp.where(x >= 0, x, 0))


@rule("_standard_gamma")
def _gamma(call: RuleContext, x: Array) -> Array:
    return jnp.maximum(jax.random.gamma(_jax_key(call), x, dtype=x.dtype), jnp.finfo(x.dtype).tiny)


@rule("rrelu_with_noise")
def _rrelu(
    call: RuleContext, x: Array, noise: Array, lower: float, upper: float, training: bool
) -> tuple[Array, Array]:
    if not training:
        return jnp.where(x > 0, x, x * (lower + upper) / 2), noise
    slopes = jnp.where(x > 0, 1, _uniform(call, x, lower, upper))
    return x * slopes, slopes
