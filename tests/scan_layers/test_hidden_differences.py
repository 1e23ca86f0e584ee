"""What one layer's trace does not show gives PyTorch's result, or an error that names it."""

import collections
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


class Block(nn.Module):
    def __init__(self, code=lambda block, x: x + block.linear(x).tanh(), **attributes):
        super().__init__()
        self.linear, self.code = nn.Linear(4, 4), code
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.code(self, *args)


def chained(layers, x, *more, between=lambda x: None):
    for layer in layers:
        between(x := layer(x, *more))
    return x


class Net(nn.Module):
    def __init__(self, make=lambda i: Block(), loop=chained):
        super().__init__()
        self.first, self.loop = nn.Linear(4, 4), loop
        self.layers = nn.ModuleList(map(make, range(4)))
        self.to(DEVICE)

    def forward(self, x):
        return self.loop(self.layers, self.first(x))


def scanned(net, x):
    f = make_primitive(net, scan_layers="layers")
    y, pullback = jax.vjp(f, x)
    return y, *pullback(jnp.ones_like(y))


def check(net):
    x = normal(3, 4)
    found, given = scanned(net, x), tensor(x).requires_grad_()
    y = net(given)
    assert_close(found, (y, *torch.autograd.grad(y.sum(), given)), 1e-4, 1e-5)


def refused(net, message):
    with pytest.raises(errors.JaxTorchError, match=message):
        scanned(net, normal(3, 4))


def in_place(i):
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))


def all_states(layers, x):
    states = []
    chained(layers, x, between=states.append)
    return torch.stack(states)


def test_a_write_to_an_input_that_nothing_else_uses():
    check(Net(in_place))


@pytest.mark.parametrize(
    ("make", "loop"),
    [
        (in_place, lambda layers, x: chained(layers, x) + x),
        (in_place, lambda layers, x: (x[0], chained(layers, x))[0]),
        (in_place, all_states),
        (lambda i: Block(lambda b, x, y: x + y.data.mul_(2)), lambda n, x: chained(n, x, x + 1)),
    ],
)
def test_a_write_that_the_model_would_miss(make, loop):
    refused(Net(make, loop), r"args\[.\] of the layers of 'layers' is written to in place")


def ordered(i):
    parts = [("norm", nn.LayerNorm(4)), ("linear", nn.Linear(4, 4))]
    return nn.Sequential(collections.OrderedDict(parts if i < 2 else parts[::-1]))


def repeated(i):
    parts = [nn.Linear(4, 4), tanh := nn.Tanh(), nn.Linear(4, 4)]
    return nn.Sequential(*parts, *[tanh] * (i < 3))


def aliased(i):
    a, b = nn.ReLU(), nn.Tanh()
    return Block(lambda block, x: block.out(block.linear(x)), a=a, b=b, out=a if i < 3 else b)


def through_dict(i):
    return Block(lambda block, x: block.linear(x) * vars(block).get("k", 1), k=1 + i // 2, index=i)


@pytest.mark.parametrize("make", [ordered, repeated, aliased, through_dict])
def test_layers_are_told_apart(make):
    check(Net(make))


def test_an_attribute_of_a_parameter():
    net = Net(lambda i: Block(lambda block, x: block.linear(x) * block.linear.weight.multiple))
    for i, layer in enumerate(net.layers):
        layer.linear.weight.multiple, layer.linear.weight.unread = 2, i
    check(net)
    net.layers[2].linear.weight.multiple = 3
    refused(net, "'linear.weight.multiple' is 2 in layer 0 and 3 in layer 2")


@pytest.mark.parametrize(
    ("kind", "key"), [(dict, id), (dict, lambda x: x), (weakref.WeakKeyDictionary, lambda x: x)]
)
@pytest.mark.parametrize("is_hook", [False, True])
def test_a_table_with_an_entry_for_each_layer(kind, key, is_hook):
    scales = kind()

    def scaled(part, args, y):
        return y * scales[key(part)]

    net = Net() if is_hook else Net(lambda i: Block(lambda b, x: scaled(b.linear, (), x)))
    for i, layer in enumerate(net.layers):
        scales[key(layer.linear)] = i
        if is_hook:
            layer.linear.register_forward_hook(scaled)
    refused(net, r"scales.*\[linear\]' is 0 in layer 0 and 1 in layer 1")


def test_a_hook_that_only_looks_on_may_use_such_a_table():
    numbers, seen = {}, {}
    net = Net(loop=lambda layers, x: chained(layers, x) + seen[1])
    for i, layer in enumerate(net.layers):
        numbers[layer.linear] = i
        layer.linear.register_forward_hook(lambda part, _, y: seen.update({numbers[part]: y}))
    check(net)


class Context:
    depth = 1

    def advance(self, *_):
        self.depth += 1
        return self.depth


def counted(block, x, context):
    context["depth"] += 1
    return x / context["depth"]


def advancing(layers, x):
    context = Context()
    return chained(layers, x, context, between=context.advance)


@pytest.mark.parametrize(
    ("code", "loop"),
    [
        (counted, lambda layers, x: chained(layers, x, {"depth": 0})),
        (lambda b, x, context: x / context.advance(), lambda n, x: chained(n, x, Context())),
        (lambda b, x, context: x / context.depth, advancing),
    ],
)
def test_a_counter_in_an_argument(code, loop):
    refused(Net(lambda i: Block(code), loop), r"changes? args\[1\].*depth")


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda x: x.register_hook(torch.neg), "gradient hook"),
        (lambda x: x.requires_grad and x.register_hook(torch.neg), "gradient hook"),
        (lambda x: x.data.clamp_(-0.5, 0.5), r"args\[0\] of layer 1 is neither"),
    ],
)
def test_work_between_layers_that_makes_no_new_tensor(between, message):
    refused(Net(loop=lambda layers, x: chained(layers, x, between=between)), message)


def test_backward_hooks():
    def halved(part, inputs, outputs):
        return (inputs[0] / 2,)

    net = Net()
    for layer in net.layers:
        layer.linear.register_full_backward_hook(halved)
    check(net)
    net.layers[2].register_full_backward_hook(halved)
    refused(net, "Layer 2 of 'layers' has a backward hook")
