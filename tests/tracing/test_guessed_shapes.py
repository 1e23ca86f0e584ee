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
def test_a_result_that_was_guessed_to_be_empty(select, backend):
    f = jax.jit(make_primitive(select, backend=backend))
    with pytest.raises(AT_ANY_TIME, match="out_shapes"):
        jax.block_until_ready(f(jnp.array([-4.0, 11, 12])))
    assert f(jnp.zeros(3)).size == 0


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize(
    "select", [*SELECTIONS, lambda x: x[x > 0].squeeze(), lambda x: {f"n{int((x > 10).sum())}": x}]
)
def test_outside_jit_each_call_has_its_own_shapes(select, backend):
    f = make_primitive(select, backend=backend)
    for values in [-4.0, 11, 12], [0.0, 0, 0], [11.0, 0, 0], [12.0, 1, 2]:
        assert_close(f(jnp.array(values)), select(torch.tensor(values)))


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
def test_rows_that_an_index_counts(backend):
    x, batch = jnp.ones((4, 2)), jnp.array([0, 1, 1, 2])
    with pytest.raises(AT_ANY_TIME, match=r"example_args.*out_shapes"):
        jax.jit(make_primitive(pool, backend=backend))(x, batch).block_until_ready()
    for option in {"out_shapes": jax.ShapeDtypeStruct((3, 2), "f")}, {"example_args": (x, batch)}:
        f = make_primitive(pool, backend=backend, **option)
        assert_close(jax.jit(f)(x, batch), torch.tensor([[1.0, 1], [2, 2], [1, 1]]))
