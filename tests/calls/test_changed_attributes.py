"""A direct call sees what the user has changed on a module."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


class Switched(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, device=DEVICE)
        self.enabled, self.active = True, ["a"]
        self.settings = types.SimpleNamespace(scales={"a": 2.0, "b": 3.0})

    def forward(self, x):
        scale = sum(self.settings.scales[name] for name in self.active)
        return super().forward(x) * scale if self.enabled else x


CHANGES = {
    "attribute": lambda layer: setattr(layer, "enabled", False),
    "list": lambda layer: layer.active.append("b"),
    "helper": lambda layer: layer.settings.scales.update(a=5.0),
    "hook": lambda layer: layer.register_forward_hook(lambda layer, args, y: y + 1),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda layer, args: -args[0]),
    "method": lambda layer: setattr(layer, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_direct_call_sees_a_change_to_the_module(change, is_captured, any_backend):
    model, x = nn.Sequential(Switched()), normal(2)
    f = make_primitive((lambda x: model(x)) if is_captured else model, backend=any_backend)
    before = f(x).block_until_ready()
    change(model[0])
    leaf = tensor(x, requires_grad=True)
    y = model(leaf)
    assert not np.allclose(before, y.detach().cpu())
    assert_close(f(x), y)
    assert_close(jax.grad(lambda x: f(x).sum())(x), torch.autograd.grad(y.sum(), leaf)[0])


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, device=DEVICE)
        self.cache = None
        self.register_load_state_dict_post_hook(lambda self, _: setattr(self, "cache", None))

    def forward(self, x):
        if self.cache is None:
            self.cache = self.weight.detach().inverse()
        return x @ self.cache


def test_load_runs_the_hooks_that_clear_a_cache(any_backend):
    module, x = Caching(), normal(2)
    module(tensor(x))
    f = make_primitive(module, backend=any_backend)
    f(x)
    f.load({"weight": 2 * jnp.eye(2)})
    assert_close((f(x), module(tensor(x))), (x / 2, x / 2))


class Steering:
    def __init__(self):
        self.strength, self.direction = 1.0, torch.ones(2, device=DEVICE)

    def hook(self, module, args, y):
        return y + self.strength * self.direction


def test_a_change_to_what_a_hook_holds(any_backend):
    module, steering, x = nn.Identity(), Steering(), jnp.zeros(2)
    module.register_forward_hook(steering.hook)
    f = make_primitive(module, backend=any_backend)
    assert f(x)[0] == 1
    steering.strength = 2.0
    assert f(x)[0] == 2
    steering.direction = -steering.direction
    assert f(x)[0] == -2


def test_a_change_to_a_class_attribute_or_to_a_cache(any_backend):
    class Masked(nn.Module):
        scale, mask = 1.0, None

        def forward(self, x):
            self.mask = torch.ones_like(x) if self.mask is None else self.mask
            return x * self.mask * self.scale

    module = Masked()
    f, x = make_primitive(module, backend=any_backend), jnp.ones(1)
    assert f(x) == 1
    Masked.scale = 2.0
    assert f(x) == 2
    module.mask = torch.full((1,), 3.0, device=DEVICE)
    assert f(x) == 6


def test_an_attribute_that_the_code_never_reads_compiles_nothing_again(compilations):
    module, x = Switched(), normal(2)
    f = make_primitive(module, backend="graph")
    for module.global_step in range(4):
        compilations.clear()
        assert_close(f(x), module(tensor(x)))
        assert len(compilations) == (module.global_step == 0)


def test_an_attribute_that_keeps_forcing_a_trace_is_named():
    module = nn.LeakyReLU()
    f = make_primitive(module, backend="graph")
    with pytest.warns(UserWarning, match="module.negative_slope keeps changing"):
        for module.negative_slope in range(2, 20):
            assert f(-jnp.ones(())) == -module.negative_slope
