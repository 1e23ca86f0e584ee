"""An error in a compiled call names the user's file and line, and the layer's path."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.comparing import graph_key
from jaxtorch_prim.tracing.recording import record
from support import AT_ANY_TIME, DEVICE

pytestmark = pytest.mark.device_assertion

BAD = jnp.array([[1, 7], [0, 0]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)

    def forward(self, x, ids):
        return x + self.embed(ids)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids):
        x = torch.zeros(*ids.shape, 3, device=ids.device)
        for block in self.blocks:
            x = block(x, ids)
        return x


LINE = f'File "{__file__}", line {Block.forward.__code__.co_firstlineno + 1}, in forward'


def text_of(function, *args):
    with pytest.raises(AT_ANY_TIME) as caught:
        jax.block_until_ready(jax.jit(function)(*args))
    return str(caught.value)


def test_a_token_out_of_range(backend):
    text = text_of(make_primitive(Net().to(DEVICE), backend=backend), BAD)
    assert LINE in text and "the layer 'blocks.0.embed' (Embedding)" in text


def test_under_vmap(backend):
    text = text_of(jax.vmap(make_primitive(Net().to(DEVICE), backend=backend)), BAD)
    assert LINE in text and "the layer 'blocks.0.embed'" in text


@pytest.mark.parametrize("map_it", [lambda g: g, lambda g: jax.vmap(g, (None, 0))])
def test_in_a_backward_pass(map_it):
    f = make_primitive(Net().to(DEVICE))
    # Nothing needs the forward pass of this sum.
    gradient = jax.grad(lambda params, ids: f.apply(params, ids).sum())
    text = text_of(map_it(gradient), f.params(), BAD)
    assert LINE in text and "the backward pass of the layer 'blocks.1.embed'" in text


def test_a_module_in_a_closure(backend):
    net = Net().to(DEVICE)
    text = text_of(make_primitive(lambda ids: net(ids), backend=backend), BAD)
    assert LINE in text and "'Net.blocks.0.embed'" in text


def test_a_scan_does_not_blame_its_first_layer(backend):
    f = make_primitive(Net().to(DEVICE), scan_layers="blocks", backend=backend)
    text = text_of(f.apply, f.params(), BAD)
    assert LINE in text and "'blocks.*.embed'" in text


def test_a_model_of_torchs_own_layers_gives_the_line_that_called_it():
    f = make_primitive(nn.Sequential(nn.Embedding(5, 3)).to(DEVICE))

    def caller(ids):
        return f(ids)

    text = text_of(caller, BAD)
    assert f"line {caller.__code__.co_firstlineno + 1}, in caller" in text and "'0'" in text


def test_equal_graphs_from_two_lines_have_one_key():
    def one(guard, tensors):
        return [tensors[0].sum()]

    def other(guard, tensors):
        return [tensors[0].sum()]

    a, b = (record(run, [Spec((3,), "float32")], "cpu").graph for run in (one, other))
    assert a.nodes[0].location != b.nodes[0].location
    assert graph_key(a) == graph_key(b) and str(a) == str(b)


def test_on_xla_where_a_result_cannot_hold_a_nan():
    f = make_primitive(Net().to(DEVICE), method=lambda net, ids: net(ids).argmax(), backend="xla")
    text = text_of(f, BAD)
    assert LINE in text and "the layer 'blocks." in text
