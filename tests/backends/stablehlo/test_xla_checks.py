"""Where torch raises on values, no plausible number comes out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from inlining import CUSTOM_CALL, in_torch, inlined

from jaxtorch_prim import make_primitive
from support import assert_close, normal

INDEXING = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "cross_entropy": lambda x, i: F.cross_entropy(x.t(), i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x[0].sigmoid(), i / 2),
    "hidden by a comparison": lambda x, i: (x[i] > 0).float(),
}


@pytest.mark.parametrize("fn", INDEXING.values(), ids=INDEXING)
def test_a_result_is_nan_exactly_where_torch_raises(fn):
    f, x = inlined(fn), normal(3, 2)
    assert CUSTOM_CALL not in jax.jit(f).lower(x, np.array([0, 1])).as_text()
    for index in (2, 3, -1, -4):
        indices = np.array([0, index])
        try:
            # On the CPU, where a bad index is an exception. On a GPU it is a device assertion.
            expected = fn(torch.tensor(np.asarray(x)), torch.tensor(indices))
        except (IndexError, RuntimeError):
            assert jnp.isnan(f(x, indices)).all()
        else:
            assert_close(f(x, indices), expected)


def test_gradients_are_nan_too():
    f = inlined(lambda table, w, i: (F.embedding(i, table) * w).sum())
    for argument in (0, 1):
        assert jnp.isnan(jax.grad(f, argument)(normal(3, 2), normal(2), np.array([5]))).all()


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_integers_that_only_the_backward_pass_reads_need_no_custom_call(transform):
    f = inlined(lambda x, i: x[i].max(0).values.square().sum())
    step, args = jax.jit(transform(jax.value_and_grad(f))), (normal(2, 3, 3), np.full((2, 2), 7))
    assert CUSTOM_CALL not in step.lower(*args).as_text()
    assert jnp.isnan(step(*args)[0]).all()


def test_integers_beside_a_nan_raise_or_once_exported_are_the_least_there_is():
    f = make_primitive(lambda x, i: tuple(x[i].max(0)), backend="xla")
    args = normal(3), jnp.array([7])
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        jax.block_until_ready(jax.jit(f)(*args))
    values, where = jax.export.export(jax.jit(f))(*args).call(*args)
    assert jnp.isnan(values) and where == np.iinfo(np.int32).min


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda n: n * 2**40, "overflow int32"),
        (lambda n: 6 // (n - 1), "divided by zero"),
        (lambda n: n[n * 2] > 0, "out of range"),
    ],
)
def test_a_call_with_no_result_to_hold_a_nan_raises(fn, message):
    f, good = inlined(fn), np.array([0, 0])
    assert_close(f(good), in_torch(fn, good))
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(f(np.array([0, 1])))
    assert message in f.explain(good).partition("ATen graph")[0]


def test_such_a_call_still_exports():
    exported = jax.export.export(jax.jit(inlined(lambda n: n * 2**20)))(np.array([1]))
    assert exported.call(np.array([3])) == 3 * 2**20
    assert exported.call(np.array([2**20])) == np.iinfo(np.int32).min


def test_a_singular_matrix():
    f = inlined(lambda a: torch.linalg.inv(a).isfinite().float())
    assert f(jnp.eye(2)).all() and jnp.isnan(f(jnp.ones((2, 2)))).all()


def test_forward_mode_through_a_backward_that_clips():
    def clipped(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda g: g.clamp(-1, 1))
        return y

    f, x = inlined(clipped), normal(3)
    assert_close(jax.grad(lambda x: 5 * f(x).sum())(x), np.full(3, 2.0))
    assert jnp.isnan(jax.jvp(f, (x,), (x,))[1]).all()
