"""Under `vmap`, a row for which PyTorch would raise becomes NaN, and leaves the others alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

from jaxtorch_prim import make_primitive
from support import assert_close, normal


def density(scale):
    return Normal(0.0, scale).log_prob(scale.new_ones(2)).sum()


def in_jax(scale):
    return 2 * jax.scipy.stats.norm.logpdf(1.0, 0.0, scale)


def guarded(function):
    return lambda scale: jax.lax.cond(scale > 0, function, jnp.zeros_like, scale)


@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda g: jax.vmap(jax.grad(g)),
        lambda g: jax.grad(lambda s: jax.vmap(g)(s).sum()),
        lambda g: jax.vmap(jax.hessian(g)),
        lambda g: lambda s: jax.vmap(jax.vmap(g))(jnp.stack([s, -s, abs(s)])),
    ],
)
def test_a_guard_keeps_the_good_rows(transform):
    f, scales = make_primitive(density, backend="xla"), jnp.array([1.5, -1, 0.5])
    assert_close(jax.jit(transform(guarded(f)))(scales), transform(guarded(in_jax))(scales))


@pytest.mark.parametrize("method", ["auto", "sequential"])
def test_each_map_has_its_own_bad_rows(method):
    def code(matrix, index):
        factor = torch.linalg.cholesky(matrix)
        return factor.index_select(0, index[None]), factor.sum()

    f = make_primitive(code, backend="xla", vmap_method=method)
    matrices, indices = jnp.array([4.0, -1, 9])[:, None, None] * jnp.eye(2), jnp.array([0, 1, 2])
    rows, totals = jax.vmap(jax.vmap(f, (None, 0)), (0, None))(matrices, indices)
    is_bad = np.array([False, True, False])[:, None] | np.array([False, False, True])
    np.testing.assert_allclose(totals, np.where(is_bad, np.nan, [[4], [0], [6]]))
    assert (np.isnan(rows).all((2, 3)) == is_bad).all()
    assert_close(rows[2, 1], np.array([[0.0, 3]], np.float32))


def test_gradients_of_shared_weights():
    f = make_primitive(nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)), backend="xla")
    params, tokens = f.params(), jnp.array([[1, 2], [3, 5], [4, 4]])

    def loss(params, row):
        return (f.apply(params, row) ** 2).sum()

    each = jax.vmap(jax.grad(loss), (None, 0))(params, tokens)
    for row in (0, 2):
        assert_close({k: v[row] for k, v in each.items()}, jax.grad(loss)(params, tokens[row]))
    total = jax.grad(lambda params: jax.vmap(loss, (None, 0))(params, tokens).sum())(params)
    assert all(jnp.isnan(each[name][1]).all() and jnp.isnan(total[name]).all() for name in params)


@pytest.mark.parametrize("bad", [3, -4])
def test_a_bad_index_reaches_no_other_row(bad):
    def code(table, index):
        ones, column = table.new_ones(2, 2), index[:, None].expand(2, 2)
        parts = [
            F.embedding(index, table),
            F.embedding_bag(index[None], table),
            F.nll_loss(table.T, index),
            table[index],
            table.take(index),
            table.gather(0, column),
            table.scatter(0, column, ones),
            table.index_select(0, index),
            table.index_add(0, index, ones),
            table.index_copy(0, index, ones),
            table.index_fill(0, index, 2),
            table.index_put((index,), ones, accumulate=True),
        ]
        return sum(part.sum() for part in parts)

    tables, indices = normal(3, 3, 2), jnp.array([[0, 2], [1, bad], [2, 1]])
    step = jax.vmap(jax.value_and_grad(make_primitive(code, backend="xla")))
    values, gradients = jax.jit(step)(tables, indices)
    assert np.isnan(values[1]) and np.isnan(gradients[1]).all()
    for row in (0, 2):
        table = torch.tensor(np.asarray(tables[row]), requires_grad=True)
        value = code(table, torch.tensor(indices[row].tolist()))
        assert_close((values[row], gradients[row]), (value, *torch.autograd.grad(value, table)))


def test_rows_that_write_and_draw():
    def code(weights, index):
        weights = weights.clone()
        weights[index[None]] = 0
        return torch.multinomial(weights, 1).float()

    f, keys = make_primitive(code, backend="xla"), jax.random.split(jax.random.key(0), 4)
    weights, indices = jnp.array([[1.0, 1], [1, 0], [1, 1], [1, 1]]), jnp.array([0, 0, 7, 1])
    found = jax.vmap(lambda w, i, key: f(w, i, rng=key))(weights, indices, keys)
    np.testing.assert_array_equal(found[:, 0], [1, np.nan, np.nan, 0])


def test_rows_that_run_in_a_loop():
    def code(x):
        return density(x.clone().as_strided((), (), 1)) + x.clone().resize_(3)[0]

    f, rows = make_primitive(code, backend="xla"), jnp.array([[1.0, 2], [1, -2]])
    np.testing.assert_allclose(jax.vmap(f)(rows), [in_jax(2.0) + 1, np.nan], rtol=1e-6)
