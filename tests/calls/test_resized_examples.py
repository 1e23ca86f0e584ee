"""`example_args=` serves calls of other sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor

START, END = 1, 2


def sentences(rows, length):
    ids = np.random.default_rng(length).integers(3, 9, (rows, length), np.int32)
    ids[:, 0], ids[:, -1] = START, END
    return jnp.asarray(ids)


def at_end_token(ids, states):
    if (ids.numpy(force=True) == END).sum(1).tolist() != [1] * len(ids):
        raise ValueError("Each row needs one end token.")
    return states[ids == END]


@pytest.mark.parametrize("shape", [(2, 10), (2, 40), (5, 8), (1, 3)])
def test_sequences_keep_their_end_tokens(shape):
    f = make_primitive(at_end_token, example_args=(sentences(2, 8), normal(2, 8, 3)))
    states = normal(*shape, 3)
    assert_close(jax.jit(f)(sentences(*shape), states, rng=jax.random.key(0)), states[:, -1])


def steps(times):
    if not (np.diff(times.numpy(force=True)) > 0).all():
        raise ValueError("The times must rise.")
    return times.diff()


def classes(rows):
    if not np.isin(rows.numpy(force=True), [0, 1]).all() or (rows.sum(1) != 1).any():
        raise ValueError("The rows must be one-hot.")
    return rows.argmax(1) + 0.5


@pytest.mark.parametrize(
    ("code", "example", "argument"),
    [
        (steps, jnp.arange(3.0), jnp.arange(7.0) ** 2),
        (classes, jnp.eye(3), jnp.eye(3)[jnp.array([2, 0, 1, 1])]),
    ],
)
def test_floats_stay_distinct_or_else_stay_valid(code, example, argument):
    f = make_primitive(code, example_args=(example,))
    assert_close(jax.jit(f)(argument), code(tensor(argument)))


def test_an_example_of_another_rank_is_left_out():
    f = make_primitive(lambda x: x * float(x.max()), example_args=(torch.ones(2, 2),))
    assert_close(jax.jit(f)(jnp.full(3, 2.0)), jnp.full(3, 4.0))
