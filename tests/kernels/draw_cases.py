"""Checks the random kernels through whole calls. As a script, it does so in the interpreter."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir import device_draws
from jaxtorch_prim.kernels import toolchain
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


def alignment():
    """The kernel has one path for aligned tensors, and one for the rest. They must agree."""

    def drop(x, start):
        aligned, _ = torch.native_dropout(x[:64], DROPOUT, True)
        shifted, _ = torch.native_dropout(x[start : start + 64], DROPOUT, True)
        return aligned, shifted

    x = jnp.ones(80)
    results = [make_primitive(functools.partial(drop, start=n))(x, rng=KEY) for n in (0, 1)]
    assert_close(*results, 0, 0)
    assert 0 < (results[0][1] == 0).sum() < 32


CHECKS = {check.__name__: check for check in (distributions, dropout, alignment)}


def _load_in_interpreter(self, device):
    def launch(programs, *arguments):
        noise.draw_noise[programs,](*arguments, **noise.constants(*self._variant))

    return launch


if __name__ == "__main__":
    from jaxtorch_prim.kernels import noise

    device_draws.can_draw_on = lambda device: True
    torch.cuda.current_device = lambda: -1
    toolchain._usable, noise.Noise._load = True, _load_in_interpreter
    CHECKS[sys.argv[1]]()
    assert toolchain._noise_kernels and all(toolchain._noise_kernels.values())
