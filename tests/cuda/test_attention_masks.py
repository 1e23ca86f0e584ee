"""That the backward pass of attention with dropout sees the forward pass's mask."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxtorch_prim import make_primitive
from support import assert_close, normal

DROPOUT = 0.25
# As many keys as a head is wide, so that one-hot values have the shape of any others.
SHAPE = 2, 2, 32, 32

pytestmark = pytest.mark.parametrize(
    "kernel, dtype, tolerance",
    [
        (SDPBackend.MATH, "float32", 1e-4),
        pytest.param(SDPBackend.EFFICIENT_ATTENTION, "float32", 1e-3, marks=pytest.mark.gpu),
        pytest.param(SDPBackend.FLASH_ATTENTION, "float16", 1e-2, marks=pytest.mark.gpu),
    ],
    ids=["math", "efficient", "flash"],
)


def attend(kernel, q, k, v):
    with sdpa_kernel(kernel):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT)


def reference(kept, q, k, v):
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    return (jax.nn.softmax(q @ k.mT / SHAPE[-1] ** 0.5) * kept / (1 - DROPOUT)) @ v


def value_and_gradients(function, *operands):
    out, pullback = jax.vjp(function, *operands)
    return out.astype(jnp.float32), pullback(normal(*SHAPE, seed=3).astype(out.dtype))


def operands(dtype):
    return [normal(*SHAPE, seed=seed).astype(dtype) for seed in range(3)]


def test_the_gradient_is_that_of_the_mask_that_was_drawn(kernel, dtype, tolerance, backend):
    f = make_primitive(functools.partial(attend, kernel), backend=backend)
    call = functools.partial(f, rng=jax.random.key(1))
    q, k, v = operands(dtype)
    # With equal scores and one-hot values, the result shows which weights were kept.
    kept = call(q * 0, k, jnp.broadcast_to(jnp.eye(SHAPE[-1], dtype=dtype), SHAPE)) != 0
    assert abs(kept.mean() - (1 - DROPOUT)) < 0.03
    expected = value_and_gradients(functools.partial(reference, kept), q, k, v)
    # More than once, since the eager backend watches only its first call.
    for _ in range(3):
        assert_close(value_and_gradients(call, q, k, v), expected, tolerance, tolerance)


def test_each_mapped_row_gets_what_it_would_alone(kernel, dtype, tolerance):
    f = make_primitive(functools.partial(attend, kernel))

    def step(key):
        return value_and_gradients(functools.partial(f, rng=key), *operands(dtype))

    keys = jax.random.split(jax.random.key(1), 3)
    expected = jax.tree.map(lambda *rows: jnp.stack(rows), *map(step, keys))
    assert_close(jax.vmap(step)(keys), expected, tolerance, tolerance)
