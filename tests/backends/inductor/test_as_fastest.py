"""Inductor as a candidate of `backend="fastest"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.fastest import backend
from jaxtorch_prim.backends.fastest.tuning import Choice
from jaxtorch_prim.backends.inductor import compiler
from support import assert_close, normal, tensor

pytestmark = pytest.mark.slow_compile


def test_a_call_that_breaks_an_assumption_takes_the_other_branch(monkeypatch):
    monkeypatch.setattr(backend, "remembered", lambda *_: Choice("inductor", {}))

    def branching(x):
        return (x.sin() if x.sum() > 0 else x.square() * 3).sum()

    f, positive = make_primitive(branching, backend="fastest"), jnp.abs(normal(5))
    step = jax.jit(jax.value_and_grad(f))
    for x in (positive, -positive, -positive, positive):
        leaf = tensor(x, requires_grad=True)
        assert_close(step(x), (branching(leaf), torch.autograd.grad(branching(leaf), leaf)[0]))


def test_a_compilation_ends_when_its_time_is_up(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path))
    with compiler.time_limit(0.1), pytest.raises(TimeoutError):
        make_primitive(torch.sin, backend="inductor")(normal(3))
    assert compiler._worker is None


def test_scattered_sums_are_added_in_pytorchs_order(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def scatter(rows, ids):
        return [x.new_zeros(7, *x.shape[1:]).index_add(0, ids, 2 * x) for x in (rows, rows[:, 0])]

    rows, ids = normal(20_000, 19), jnp.arange(20_000) * 5 % 7
    if jax.default_backend() != "cpu":
        pytest.skip("PyTorch's own order varies on a GPU")
    f = make_primitive(scatter, backend="inductor")
    for found, expected in zip(f(rows, ids), scatter(tensor(rows), tensor(ids)), strict=True):
        np.testing.assert_array_equal(found, expected)
