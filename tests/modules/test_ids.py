"""The code runs on a copy of the module, and still finds a layer or a weight by its `id()`."""

import jax
import jax.numpy as jnp
import pytest
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor

GAINS = {}


class Tagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2, device=DEVICE) for _ in range(3))
        first, second, third = self.layers
        self.gains = {id(first): 2.0, (id(second), "gain"): 3.0}
        self.decays = {id(first.weight): 0.5}
        self.skipped, self.last = {id(second.bias), id(third.weight)}, id(third)
        self.favourite = id(third.bias)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * self.gains.get(id(layer), 1) * self.gains.get((id(layer), "gain"), 1)
            x = x.sin() if id(layer) == self.last else x
        for weight in self.parameters():
            if id(weight) not in self.skipped:
                x = x + self.decays.get(id(weight), 0.1) * weight.square().sum()
            x = 2 * x if id(weight) == self.favourite else x
        return x.sum()


def test_the_module_holds_ids(any_backend, jit):
    module, x = Tagged(), normal(2)
    f, expected = make_primitive(module, backend=any_backend), module(tensor(x))
    expected.backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    call, step = jit(f), jit(jax.value_and_grad(f.apply))
    # Later calls borrow their copy.
    for _ in range(3):
        assert_close(call(x), expected)
        assert_close(step(f.params(), x), (expected, gradients))


def test_a_closure_holds_ids(backend, jit):
    module, x = nn.Linear(2, 2, device=DEVICE), normal(2)
    names = {id(weight): name for name, weight in module.named_parameters()}

    def penalty(module, x):
        return sum(w.sum() for w in module.parameters() if names.get(id(w)) == "bias") + x.sum()

    f = make_primitive(module, method=penalty, backend=backend)
    found = jit(jax.grad(f.apply))(f.params(), x)
    assert_close(found, {"weight": jnp.zeros((2, 2)), "bias": jnp.ones(2)})


class Registered(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAINS.get(id(self), 1)


def test_a_global_holds_ids(monkeypatch, jit):
    module, x = Registered(2, 2, device=DEVICE), normal(2)
    monkeypatch.setitem(GAINS, id(module), 3.0)
    f, expected = make_primitive(module), module(tensor(x))
    assert_close(jit(f)(x), expected)
    assert_close(jax.jit(f.apply)({k: 2 * v for k, v in f.params().items()}, x), 2 * expected)


class Decayed(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAINS.get(self.key(self.weight), 1)


@pytest.mark.parametrize("key", [id, lambda weight: weight])
def test_a_global_finds_only_the_module_s_own_weight(key, monkeypatch, backend, jit):
    module, x = Decayed(2, 2, device=DEVICE), normal(2)
    module.key = key
    monkeypatch.setitem(GAINS, key(module.weight), 3.0)
    f = make_primitive(module, backend=backend)
    call = jit(f)
    for _ in range(3):
        assert_close(call(x), module(tensor(x)))
    with pytest.raises(errors.UnsupportedCodeError, match=r"GAINS' has the weight 'weight'"):
        jit(f.apply)(f.params(), x)
