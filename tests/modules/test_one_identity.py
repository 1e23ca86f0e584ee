"""One object has one identity, by whichever route the code reaches it."""

import functools
import types
import weakref
from operator import getitem

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

X = np.float32([1, 2, 3])


class Holder:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held

    def get(self):
        return self.held


def through_a_global(layer):
    script = {"__name__": "script", "layer": layer}
    exec("def find(): return layer\ndef get(): return find()", script)
    return script["get"]


# Each takes an object, and returns a function that finds it again.
ROUTES = {
    "closure": lambda layer: lambda: layer,
    "default": lambda layer: lambda layer=layer: layer,
    "global": through_a_global,
    "built-in method": lambda layer: functools.partial({"key": layer}.get, "key"),
    "method wrapper": lambda layer: functools.partial((layer,).__getitem__, 0),
    "mapping proxy": lambda layer: functools.partial(
        getitem, types.MappingProxyType({0: layer}), 0
    ),
    "dict view": lambda layer: functools.partial(lambda x: next(iter(x)), {0: layer}.values()),
    "method": lambda layer: Holder(layer).get,
    "partial": lambda layer: functools.partial(lambda pair: pair[1], (0, layer)),
    "key": lambda layer: functools.partial(lambda table: next(iter(table)), {layer: 0}),
    "set": lambda layer: functools.partial(lambda items: next(iter(items)), {layer}),
    "weak reference": weakref.ref,
    "weak dict": lambda layer: functools.partial(
        lambda table: table["a"], weakref.WeakValueDictionary(a=layer)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_temporary_hook_on_a_layer_that_was_picked_beforehand(route, any_backend, jit):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(DEVICE)
    find = ROUTES[route](net[0])

    def steered(module, x, shift):
        with find().register_forward_hook(lambda layer, args, y: y + shift):
            return module(x).sum()

    f, shift = make_primitive(net, method=steered, backend=any_backend), normal(3)
    leaf = tensor(shift, requires_grad=True)
    expected = steered(net, tensor(X), leaf)
    assert_close(jit(f.apply)(f.params(), X, shift), expected)
    assert_close(jit(jax.grad(f, 1))(X, shift), torch.autograd.grad(expected, leaf)[0])


@pytest.mark.parametrize("route", ROUTES)
def test_a_weight_that_was_picked_beforehand(route, backend, jit):
    module = nn.Linear(3, 1, bias=False, device=DEVICE)
    find = ROUTES[route](module.weight)
    f = make_primitive(module, method=lambda m, x: m(x)[0] + find().square().sum(), backend=backend)
    step = jit(jax.value_and_grad(f.apply))
    for seed in range(4):
        w = normal(1, 3, seed=seed)
        value = (w * X).sum() + (w**2).sum()
        assert_close(step({"weight": w}, X), (value, {"weight": X + 2 * w}))
        assert_close(f.apply({"weight": w}, X), value)


class Gate(nn.Linear):
    penalty = 0.0

    def forward(self, x):
        y = super().forward(x)
        self.penalty = y.abs().sum()
        return y


def expected_penalty(net, loss):
    value = loss(net, tensor(X))
    gradients = torch.autograd.grad(value, [*net.parameters()])
    for gate in net:
        del gate.penalty
    return value, dict(zip(dict(net.named_parameters()), gradients, strict=True))


def test_penalties_that_layers_store_are_read_through_a_list(any_backend, jit):
    net = nn.Sequential(Gate(3, 3), Gate(3, 3)).to(DEVICE)
    gates = list(net)

    def loss(module, x):
        return module(x).sum() + sum(gate.penalty for gate in gates)

    f, expected = make_primitive(net, method=loss, backend=any_backend), expected_penalty(net, loss)
    assert_close(jit(jax.value_and_grad(f.apply))(f.params(), X), expected)
    assert_close([jit(f)(X) for _ in range(3)], [expected[0]] * 3)
    assert [gate.penalty for gate in gates] == [0, 0]


def registered_gates():
    net = nn.Sequential(Gate(3, 3), Gate(3, 3)).to(DEVICE)

    class Registry:
        gates = tuple(net)

    return net, lambda module, x: module(x).sum() + sum(gate.penalty for gate in Registry.gates)


def test_a_graph_follows_a_route_through_a_class(jit):
    net, loss = registered_gates()
    f, expected = make_primitive(net, method=loss), expected_penalty(net, loss)
    weights = [*net.parameters()]
    assert_close(jit(jax.value_and_grad(f.apply))(f.params(), X), expected)
    assert_close((jit(f)(X), jit(f.apply)(f.params(), X)), (expected[0],) * 2)
    assert all(a is b for a, b in zip(net.parameters(), weights, strict=True))
    assert [gate.penalty for gate in net] == [0, 0]


def test_eager_code_names_a_route_through_a_class(jit):
    net, loss = registered_gates()
    f = make_primitive(net, method=loss, backend="eager")
    with pytest.raises(AT_ANY_TIME, match=r"reaches the module through 'Registry.gates'"):
        jit(f.apply)(f.params(), X).block_until_ready()
    assert_close(jit(f)(X), expected_penalty(net, loss)[0])


def test_the_mode_reaches_a_layer_that_is_called_through_a_helper(any_backend, jit):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout()
            self.helper = types.SimpleNamespace(layer=self.dropout)

        def forward(self, x):
            return self.helper.layer(x)

    module = Noisy().eval()
    f = make_primitive(module, backend=any_backend)
    assert set(jit(f.train())(jnp.ones(64), rng=jax.random.key(0)).tolist()) == {0, 2}
    assert set(jit(f)(jnp.ones(64)).tolist()) == {1}
    assert not module.dropout.training


def test_a_layer_that_is_passed_as_an_argument_is_the_modules_own(backend):
    net = nn.Sequential(nn.Linear(3, 3, bias=False)).to(DEVICE)
    f = make_primitive(net, method=lambda m, x, layer: layer(x) * (layer is m[0]), backend=backend)
    assert_close(f.apply({"0.weight": 2 * jnp.eye(3)}, X, net[0]), 2 * X)


class Style:
    def __init__(self, gain):
        self.gain = gain


LOUD = Style(2.0)


def test_an_object_that_a_method_knows_by_identity_is_never_copied(any_backend, jit):
    class Styled(nn.Module):
        def forward(self, x):
            return x * self.style.gain if self.style is LOUD else x

    module = Styled()
    module.style = LOUD
    assert_close(jit(make_primitive(module, backend=any_backend))(X), 2 * X)


def test_a_result_holds_the_users_own_objects(backend, jit):
    module = nn.Identity()
    module.style = Style(3.0)
    run = lambda m, x: types.SimpleNamespace(x=x, style=m.style)  # noqa: E731
    assert jit(make_primitive(module, method=run, backend=backend))(X).style is module.style
