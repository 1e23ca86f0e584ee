"""Random stacks of transformations. Each maps a function of two vectors to another."""

import jax
import jax.numpy as jnp
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxtorch_prim import make_primitive
from support import assert_close, normal

TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap_x": lambda f: lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, w], 1), w).mean(0),
    "vmap_w": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -x])).prod(0),
    "jvp": lambda f: lambda x, w: sum(jax.jvp(f, (x, w), (w, x))),
    "jvp_x": lambda f: lambda x, w: jax.jvp(lambda x: f(x, w), (x,), (w,))[1],
    "vjp": lambda f: lambda x, w: sum(jax.vjp(f, x, w)[1](x)),
    "vjp_w": lambda f: lambda x, w: jax.vjp(lambda w: f(x, w), w)[1](x)[0],
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), c), x, length=2)[0],
}


def function(xp):
    return lambda x, w: (xp.sin(x * w) + xp.tanh(x).sum() * w / 3, xp.cos(w), (x > 0).sum())


def combined(f):
    def run(x, w):
        mixed, of_w, count = f(x, w)
        return 0.5 * mixed * of_w + 0.1 * count

    return run


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    stack=st.lists(st.sampled_from(list(TRANSFORMATIONS)), min_size=2, max_size=4),
    backend=st.sampled_from(["graph", "eager"]),
    vmap_method=st.sampled_from(["auto", "sequential"]),
)
@example(stack=["vmap_x", "scan", "vjp", "vmap_w"], backend="graph", vmap_method="auto")
@example(stack=["vjp", "checkpoint", "vmap_x", "vjp_w"], backend="graph", vmap_method="auto")
def test_any_stack_equals_jax_numpy(stack, backend, vmap_method):
    f = make_primitive(function(torch), backend=backend, vmap_method=vmap_method)
    found, expected = combined(f), combined(function(jnp))
    for name in stack:
        found, expected = TRANSFORMATIONS[name](found), TRANSFORMATIONS[name](expected)
    with jax.enable_x64():
        args = [0.5 * normal(3, seed=seed, dtype=jnp.float64) for seed in (0, 1)]
        assert_close(jax.jit(found)(*args), jax.jit(expected)(*args), 1e-9, 1e-11)
