import jax
import jax.numpy as jnp
import pytest

from support import assert_close, normal

pytestmark = pytest.mark.slow_compile


def dense_sum(targets, sources, weights):
    return jnp.exp(-((targets[:, None] - sources[None]) ** 2).sum(-1)) @ weights


def test_a_lazy_reduction_has_the_dense_values_and_gradient_under_jit_and_vmap(example):
    script = example("keops_kernel")
    targets, rest = normal(2, 20, 3), (normal(30, 3), normal(30, 1))
    dense = jax.value_and_grad(lambda targets: (dense_sum(targets, *rest) ** 2).mean())
    assert_close(script.energy_and_gradient(targets[0], *rest), dense(targets[0]), 1e-4, 1e-5)
    ours = jax.vmap(script.energy_and_gradient, (0, None, None))(targets, *rest)
    assert_close(ours, jax.vmap(dense)(targets), 1e-4, 1e-5)
