"""Special functions and orthogonal polynomials."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, opmath
from jaxtorch_prim.backends.stablehlo.rules.elementwise import elementwise
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


def _zeta(x: Array, q: Array) -> Array:
    """XLA's series is too short for a negative `q`, so its terms below zero are mirrored."""
    x, q = jnp.broadcast_arrays(x, q)
    fraction = q - jnp.floor(q)
    mirrored = (lax.zeta(x, 1 - fraction) - lax.zeta(x, 1 - q)) * (1 - 2 * (x % 2))
    is_mirrored = (q < 0) & (fraction > 0) & (x > 1) & (x == jnp.floor(x))
    is_pole = (x == 1) | ((x > 1) & (q <= 0) & (fraction == 0))
    value = jnp.where(is_mirrored, lax.zeta(x, fraction) + mirrored, lax.zeta(x, q))
    return jnp.where(is_pole, jnp.inf, value)


def _erfcx(x: Array) -> Array:
    """Laplace's continued fraction, where the two factors would overflow and underflow."""
    tail = x
    for n in range(24, 0, -1):
        tail = x + (n / 2) / tail
    return jnp.where(x > 5, 1 / (math.sqrt(math.pi) * tail), jnp.exp(x * x) * lax.erfc(x))


@rule("polygamma polygamma_")
def _polygamma(call: RuleContext, n: int, x: Array) -> Array:
    x = convert(x, opmath(call.out.dtype))
    return (
        _digamma(x)
        if n == 0
        else -((-1.0) ** n) * math.factorial(n) * _zeta(jnp.full_like(x, n + 1), x)
    )


def _polynomial(
    first: Callable[[Array], Array], step: Callable[..., Array], *, shifted: bool = False
) -> Callable[[Array, Array], Array]:
    """From P(1), and P(k + 1) as `step(k, x, P(k), P(k - 1))`. P(0) is 1."""

    def evaluate(x: Array, degree: Array) -> Array:
        x, degree = jnp.broadcast_arrays(2 * x - 1 if shifted else x, jnp.trunc(degree))

        def advance(state: Any) -> Any:
            k, last, before = state
            return k + 1, jnp.where(k < degree, step(k, x, last, before), last), last

        start = jnp.ones((), x.dtype), first(x), jnp.ones_like(x)
        # Past this, adding 1 no longer changes the count.
        limit = jnp.minimum(degree, min(2.0 ** (jnp.finfo(x.dtype).nmant + 1), 2**31))
        # A polynomial that has overflowed stays so, which bounds the work for a huge degree.
        going = lambda state: jnp.any((state[0] < limit) & ~jnp.isnan(state[1]))  # noqa: E731
        value = lax.while_loop(going, advance, start)[1]
        return jnp.where(degree >= 1, jnp.where(degree > limit, jnp.nan, value), degree == 0)

    return evaluate


_CHEBYSHEV: dict[str, Callable[[Array], Array]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}

elementwise(
    {
        f"special_{prefix}chebyshev_polynomial_{kind}": _polynomial(
            first, lambda k, x, p, q: 2 * x * p - q, shifted=bool(prefix)
        )
        for kind, first in _CHEBYSHEV.items()
        for prefix in ("", "shifted_")
    }
    | {
        "special_hermite_polynomial_h": _polynomial(
            lambda x: 2 * x, lambda k, x, p, q: 2 * x * p - 2 * k * q
        ),
        "special_hermite_polynomial_he": _polynomial(lambda x: x, lambda k, x, p, q: x * p - k * q),
        "special_laguerre_polynomial_l": _polynomial(
            lambda x: 1 - x, lambda k, x, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
        ),
        "special_legendre_polynomial_p": _polynomial(
            lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
        ),
        "erf": lax.erf,
        "erfc": lax.erfc,
        "erfinv": lax.erf_inv,
        "lgamma": lax.lgamma,
        "digamma": _digamma,
        "igamma": special.gammainc,
        "igammac": special.gammaincc,
        "special_zeta": _zeta,
        "special_erfcx": _erfcx,
        "special_ndtri": lambda x: jnp.where((x < 0) | (x > 1), jnp.nan, special.ndtri(x)),
        "special_i0e": lax.bessel_i0e,
        "special_i1e": lax.bessel_i1e,
        "i0 special_modified_bessel_i0": special.i0,
        "special_i1 special_modified_bessel_i1": special.i1,
        "special_spherical_bessel_j0": (
            lambda x: jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x))
        ),
    }
)
