"""torch.distributions validates its arguments by value. It still traces, and still validates."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import distributions

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


def log_density(scale, x):
    mixture = distributions.Categorical(logits=x).entropy()
    return distributions.Gamma(scale, 2.0).log_prob(x.abs()).sum() + mixture


def test_valid_values_give_pytorchs_gradients_and_invalid_ones_an_error(monkeypatch):
    # The first torch.compile in a process turns validation off for good.
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)
    f = make_primitive(log_density, backend="graph")
    each = jax.jit(jax.vmap(jax.grad(f), (0, None)))
    scales, x = jnp.exp(normal(2, 3)), normal(3)
    leaf = tensor(scales, requires_grad=True)
    sum(log_density(row, tensor(x)) for row in leaf).backward()
    assert_close(each(scales, x), leaf.grad, 1e-4, 1e-5)
    message = r"out of range for torch.distributions.*test_distribution_checks.py:15"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        each(scales.at[1, 2].set(-1.0), x).block_until_ready()


def test_an_ordinary_branch_is_not_taken_for_a_check():
    f = make_primitive(lambda x: x if torch.all(x > 0) else -x)
    assert_close(f(-jnp.ones(2)), jnp.ones(2))
