"""Checks the random kernels through whole calls. As a script, it does so in the interpreter."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir import device_draws
from support import assert_close, normal

KEY = jax.random.key(1)
DROPOUT = 0.25


def distributions():
    def draw(x):
        return {
            "rand": torch.rand(x.shape, device=x.device),
            "again": torch.rand_like(x),
            "uniform": x.clone().uniform_(-2, 4),
            "strided": x.clone().T.uniform_(-2, 4).T,
            "half": torch.rand_like(x, dtype=torch.float16).float(),
            "randn": torch.randn_like(x),
            "normal": x.clone().normal_(3, 0.5),
            "bernoulli": x.clone().bernoulli_(0.2),
        }

    x = jnp.zeros((150, 201))
    drawn = make_primitive(draw, backend="graph")(x, rng=KEY)
    flat, wide, unit = (0.5, 12**-0.5, 0, 1), (1, 3**0.5, -2, 4), (0, 1, -7, 7)
    expected = [flat, flat, wide, wide, flat, unit, (3, 0.5, -1, 7), (0.2, 0.4, 0, 1.5)]
    for name, (mean, deviation, low, high) in zip(draw(torch.zeros(2, 2)), expected, strict=True):
        values = np.asarray(drawn[name])
        assert abs(values.mean() - mean) < 5 * deviation / values.size**0.5, name
        assert abs(values.std() / deviation - 1) < 0.03, name
        assert low <= values.min() and values.max() < high, name
    # Draws are independent of each other, of their own neighbours, and of another key's.
    other = make_primitive(draw, backend="graph")(x, rng=jax.random.key(2))
    series = [values.ravel() for values in (*drawn.values(), other["rand"])]
    series += [np.roll(series[0], shift) for shift in (1, 2, 4, 256, 1024)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03
    assert_close(make_primitive(draw, backend="eager")(x, rng=KEY), drawn, 0, 0)


def dropout():
    def drop(x):
        return torch.native_dropout(x.T, DROPOUT, True)[0].T

    x, f = normal(3, 40, 50), make_primitive(drop, backend="graph")

    def step(x, key):
        y, pullback = jax.vjp(functools.partial(f, rng=key), x)
        return y, *pullback(jnp.ones_like(y))

    for impl in ("threefry2x32", "rbg"):
        keys = jax.random.split(jax.random.key(0, impl=impl), 3)
        y, gradient = map(jnp.stack, zip(*map(step, x, keys), strict=True))
        assert abs((y == 0).mean() - DROPOUT) < 0.03
        assert ((y[0] == 0) != (y[1] == 0)).mean() > 0.3
        assert_close(gradient, (y != 0) / (1 - DROPOUT))
        assert_close(y, x * gradient)
        assert_close(jax.vmap(step)(x, keys), (y, gradient), 0, 0)
        # Each row of x with each key.
        both, _ = jax.vmap(jax.vmap(step, (None, 0)), (0, None))(x, keys)
        assert_close(both, x[:, None] * gradient)


def _attend(is_causal, q, k, v, bias=None):
    if bias is not None:
        bias = bias.expand(*q.shape[:-1], k.shape[-2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, bias, True, DROPOUT, is_causal)[0]


def _reference(is_causal, kept, q, k, v, bias=None):
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)
    is_seen = (jnp.tri(*scores.shape[-2:], dtype=bool) | (not is_causal)) & (scores > -jnp.inf)
    return (jax.nn.softmax(scores, where=is_seen) * kept / (1 - DROPOUT)) @ v


def _check_attention(length, sources, width, is_causal=False, bias=None, dtype=jnp.float32):
    shapes = (length, width), (sources, width), (sources, 8)
    q, k, v = (normal(2, 2, *shape, seed=i).astype(dtype) for i, shape in enumerate(shapes))
    args = q, k, v, *(() if bias is None else (bias,))
    f, plain = (make_primitive(functools.partial(_attend, c)) for c in (is_causal, False))
    # With equal scores and one-hot values, the result shows which weights were kept.
    one_hot = jnp.broadcast_to(jnp.eye(sources, dtype=dtype), (2, 2, sources, sources))
    kept = plain(q * 0, k, one_hot, rng=KEY) != 0
    assert abs(kept.mean() - 1 + DROPOUT) < 0.03
    for axis in range(4):
        assert (kept != jnp.roll(kept, 1, axis)).mean() > 0.3
    cotangent, tolerance = normal(2, 2, length, 8), 300 * jnp.finfo(dtype).eps
    tolerance = min(tolerance, 1e-2)

    def derived(function):
        out, pullback = jax.vjp(function, *args)
        return out, pullback(cotangent.astype(out.dtype))

    expected = derived(functools.partial(_reference, is_causal, kept))
    assert_close(derived(functools.partial(f, rng=KEY)), expected, tolerance, tolerance)
    return f, args


def attention():
    _check_attention(70, 70, 40, is_causal=True)
    _check_attention(9, 75, 8, dtype=jnp.float16)
    bias = normal(2, 1, 40, 13).at[0, 0, 3].set(-jnp.inf).at[1, 0, :, :5].set(-jnp.inf)
    _check_attention(40, 13, 40, bias=bias.at[1, 0, 7].set(jnp.finfo(jnp.float32).min))


def mapped_attention():
    f, (q, k, v, bias) = _check_attention(16, 24, 8, bias=normal(16, 24))
    eager = make_primitive(functools.partial(_attend, False), backend="eager")

    def gradient(f, q, key):
        return jax.grad(lambda *args: (f(*args, rng=key) ** 2).sum(), range(4))(q, k, v, bias)

    queries, keys = jnp.stack([q, 2 * q, -q]), jax.random.split(KEY, 3)
    rows = [gradient(f, *row) for row in zip(queries, keys, strict=True)]
    expected = jax.tree.map(lambda *parts: jnp.stack(parts), *rows)
    assert_close(jax.vmap(functools.partial(gradient, f))(queries, keys), expected)
    # More than once, since the eager backend watches only its first call.
    for _ in range(3):
        assert_close(gradient(eager, q, keys[0]), rows[0])


CHECKS = {check.__name__: check for check in (distributions, dropout, attention, mapped_attention)}

if __name__ == "__main__":
    device_draws.can_draw_on = lambda device: True
    CHECKS[sys.argv[1]]()
