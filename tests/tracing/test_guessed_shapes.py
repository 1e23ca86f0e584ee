"""A shape from a run on made-up values is checked, even where only the shape is used."""

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import AT_ANY_TIME, assert_close

SELECTIONS = [
    lambda x: x[x > 10],
    lambda x: x.masked_select(x > 10),
    lambda x: (x > 10).nonzero(),
    lambda x: x[: int((x > 10).sum())],
]


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("select", SELECTIONS)
def test_a_result_that_was_guessed_to_be_empty(select, backend, jit):
    f = jit(make_primitive(select, backend=backend))
    with pytest.raises(AT_ANY_TIME, match="out_shapes"):
        jax.block_until_ready(f(jnp.array([-4.0, 11, 12])))
    assert f(jnp.zeros(3)).size == 0


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize(
    "around",
    [lambda f: f, lambda f: lambda x: jax.vmap(f)(x[None])[0]],
    ids=["plain", "vmap"],
)
def test_a_call_whose_shape_alone_is_used(around, backend):
    f = around(make_primitive(lambda x: x[x > 0], backend=backend))
    with pytest.raises(AT_ANY_TIME, match="out_shapes"):
        jax.jit(lambda x: f(x).shape[0])(jnp.array([1.0, -1, -1, 2, -1, -1])).block_until_ready()


def pool(x, batch):
    return x.new_zeros(int(batch.max()) + 1, 2).index_add(0, batch, x)


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_rows_that_an_index_counts(backend, jit):
    x, batch = jnp.ones((4, 2)), jnp.array([0, 1, 1, 2])
    with pytest.raises(AT_ANY_TIME, match="out_shapes"):
        jit(make_primitive(pool, backend=backend))(x, batch).block_until_ready()
    f = make_primitive(pool, backend=backend, out_shapes=jax.ShapeDtypeStruct((3, 2), "float32"))
    assert_close(jit(f)(x, batch), torch.tensor([[1.0, 1], [2, 2], [1, 1]]))
