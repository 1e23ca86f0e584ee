"""Cases in which torch.vmap itself differs from a loop, or a sum over rows loses accuracy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor

INDICES = {
    "after a slice": lambda i: (slice(None), i),
    "twice after a slice": lambda i: (slice(None), i, i),
    "after two slices": lambda i: (slice(None), slice(None), i),
    "around a slice": lambda i: (i, slice(None), i),
    "first": lambda i: (i,),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_indexed_writes(backend, index):
    def write(cache, positions, new):
        cache = cache.clone()
        cache[index(positions)] = new
        return cache

    # Equal sizes, so that swapped axes raise no error.
    positions = jnp.array([[0, 1], [1, 0]])
    new_shape = np.zeros((2, 2, 2))[index(np.array([0, 1]))].shape
    stacks = normal(2, 2, 2, 2), positions, normal(2, *new_shape, seed=1)
    f = make_primitive(write, backend=backend)
    for axes in list(itertools.product([0, None], repeat=3))[:-1]:
        rows = [
            [tensor(s[row if axis == 0 else 0]) for s, axis in zip(stacks, axes, strict=True)]
            for row in range(2)
        ]
        expected = torch.stack([write(cache, i.long(), new) for cache, i, new in rows])
        given = [s if axis == 0 else s[0] for s, axis in zip(stacks, axes, strict=True)]
        assert_close(jax.vmap(f, axes)(*given), expected)


@pytest.mark.parametrize(
    ("function", "value", "scalar"),
    [
        (lambda x, s: (x.half() * s).float(), 1e-3, 1e5),
        (lambda x, s: x.bfloat16() > s, 0.1, 0.1),
        (lambda x, s: x.half() == s, 0.1, 0.1),
    ],
)
def test_a_mapped_scalar_still_promotes_as_a_scalar(backend, function, value, scalar):
    xs, scalars = np.full((2, 3), value, np.float32), np.full(2, scalar, np.float32)
    expected = torch.stack(
        [function(*row) for row in zip(tensor(xs), tensor(scalars), strict=True)]
    )
    assert_close(jax.vmap(make_primitive(function, backend=backend))(xs, scalars), expected)


@pytest.mark.device_assertion
def test_an_index_out_of_range_does_not_read_another_table(backend):
    f = make_primitive(torch.nn.functional.embedding, backend=backend)
    with pytest.raises((RuntimeError, ValueError), match="out of range"):
        jax.vmap(f)(jnp.array([[2], [0]]), normal(2, 2, 3)).block_until_ready()


@pytest.mark.parametrize(
    ("function", "dtype", "rows", "each"),
    [
        (lambda w, x: (w * x.bfloat16()).float(), jnp.bfloat16, 512, 1.0),
        (lambda w, x: (w.half() * x.half()).float(), jnp.float32, 100, 1000.0),
    ],
)
def test_a_shared_gradient_is_summed_accurately(backend, function, dtype, rows, each):
    f = jax.vmap(make_primitive(function, backend=backend), (None, 0))
    gradient = jax.grad(lambda w: f(w, jnp.full((rows, 1), each)).sum())(jnp.ones(1, dtype))
    assert gradient.tolist() == [rows * each]
