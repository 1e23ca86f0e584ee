"""Indexing with a 0-d tensor, as code inside a loop over time steps does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


def assigns(x, i):
    y = x.sin()
    y[:, i] = y[:, i - 1] * 2
    y[i, ..., i] = 3.0
    return y


def fills_a_constant(x, i):
    y = torch.zeros(x.shape, device=x.device)
    y[i, 1:] = x[0, :-1]
    return y


def moves_its_index(x, i):
    j = i.clone()
    first = x[j]
    j -= 1
    return first * x[j]


def writes_to_a_clone(x, i):
    return x[i].clone().mul_(2)


TRACED = {
    "row": lambda x, i: x[i],
    "twice": lambda x, i: x[i][i - 1],
    "all_axes": lambda x, i: x[i, i, -i],
    "new_axes": lambda x, i: x[None, 1:, None, i],
    "ellipsis": lambda x, i: x[..., i, ::2],
    "beside_an_array": lambda x, i: x[i, :, torch.tensor([0, 2], device=x.device)],
    "between_arrays": lambda x, i: x[torch.stack([i, i]), i, torch.stack([i, -i])],
    "beside_a_list": lambda x, i: x[np.int64(1), [0, 2], i],
    "argmax": lambda x, i: x[x[:, 0, 0].argmax()] * i,
    "constant": lambda x, i: torch.linspace(0, 1, 5, device=x.device)[i] * x,
    "int32": lambda x, i: x[i.int().detach()],
} | {f.__name__: f for f in (assigns, fills_a_constant, moves_its_index, writes_to_a_clone)}


def writes_to_the_view(x, i):
    y = x.sin()
    y[i].mul_(2)
    return y


def writes_under_the_view(x, i):
    y = x.sin()
    row = y[i][i]
    y += 1
    return row


def writes_under_a_constant_s_view(x, i):
    table = torch.zeros(3, device=x.device)
    entry = table[i]
    table += 1
    return x + entry


def assigns_where_the_table_overlaps(x, i):
    y = x.sin()
    y.unfold(2, 3, 1)[0, 0, 0, i] = 7.0
    return y


UNTRACED = {
    "by_strides": lambda x, i: (x + 1)[i].as_strided((2, 2), (1, 2), 0),
    "overlapping": assigns_where_the_table_overlaps,
    "list": lambda x, i: [x, x.sin(), x.cos()][i],
    "after_a_mask": lambda x, i: x[torch.eye(3, 4, device=x.device).bool(), i],
} | {
    f.__name__: f
    for f in (writes_to_the_view, writes_under_the_view, writes_under_a_constant_s_view)
}


def check(function, backend):
    f, x, positions = make_primitive(function, backend=backend), normal(3, 4, 5), (2, 0, -1)

    def in_torch(i):
        leaf = tensor(x, requires_grad=True)
        y = function(leaf, torch.tensor(i, device=leaf.device))
        return y.detach(), *torch.autograd.grad(y.square().sum(), leaf)

    def step(i):
        y, pullback = jax.vjp(lambda x: f(x, i), x)
        return y, *pullback(2 * y)

    expected = tuple(map(torch.stack, zip(*map(in_torch, positions), strict=True)))
    assert_close(jax.lax.map(step, jnp.array(positions)), expected, 1e-5, 1e-5)
    assert_close(jax.vmap(step)(jnp.array(positions)), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("name", TRACED)
def test_it_traces(name, backend):
    check(TRACED[name], backend)


@pytest.mark.parametrize("name", UNTRACED)
def test_where_a_graph_could_differ_the_code_runs_eagerly(name):
    with pytest.raises(Exception, match="cannot trace"):
        make_primitive(UNTRACED[name], backend="graph")(normal(3, 4, 5), jnp.int32(1))
    check(UNTRACED[name], "auto")


@pytest.mark.device_assertion
def test_a_position_out_of_range_is_an_error():
    f = make_primitive(lambda x, i: x[i], backend="graph")
    with pytest.raises(Exception, match="out of bounds"):
        f(normal(3), jnp.int32(3)).block_until_ready()
