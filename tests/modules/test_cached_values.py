"""Values that code computes once and keeps, from its weights or from constants."""

import copy
import functools
import types

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.errors import UnsupportedCodeError
from support import DEVICE, assert_close, normal, tensor


def torch_gradients(module, params, x):
    """Those of a copy of the module that is given these parameters before its first call."""
    twin = copy.deepcopy(module)
    twin.load_state_dict({name: tensor(value) for name, value in params.items()}, strict=False)
    loss = twin(tensor(x)).sum()
    loss.backward()
    return loss, {name: weight.grad for name, weight in twin.named_parameters()}


def value_and_grad(f, x):
    return jax.value_and_grad(lambda params: f.apply(params, x).sum())


class CachesOnAHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(3))
        self.cache = types.SimpleNamespace(scale=None)

    def forward(self, x):
        if self.cache.scale is None:
            self.cache.scale = self.w.exp()
        return x * self.cache.scale


def test_a_cache_on_a_helper_follows_each_call_s_parameters(any_backend, jit):
    module, x = CachesOnAHelper().to(DEVICE).eval(), normal(3)
    step = jit(value_and_grad(make_primitive(module, backend=any_backend), x))
    for seed in (1, 2):
        params = {"w": normal(3, seed=seed)}
        assert_close(step(params), torch_gradients(module, params, x))
    assert_close(module(tensor(x)), tensor(x) * torch.e)


class CachesForEvaluation(nn.Module):
    """As the attention layers of LeViT do."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(3))
        self.cache = {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if "scale" not in self.cache:
            self.cache["scale"] = self.w.exp()
        return x * self.cache["scale"]


def test_a_cache_that_torch_has_filled_is_not_used_with_other_parameters(any_backend, jit):
    module, x, params = CachesForEvaluation().to(DEVICE).eval(), normal(3), {"w": normal(3, seed=1)}
    expected = torch_gradients(module, params, x)
    with torch.no_grad():
        module(tensor(x))
    kept = module.cache["scale"]
    f = make_primitive(module, backend=any_backend)
    assert_close(jit(value_and_grad(f, x))(params), expected)
    assert_close(jit(f.apply)(params, x).sum(), expected[0])
    assert module.cache["scale"] is kept and not module.training


class MergesForEvaluation(nn.Module):
    """As loralib's layers do. Its `train` computes, so it must have no part in a call."""

    def __init__(self):
        super().__init__()
        self.w, self.delta = nn.Parameter(torch.ones(3)), torch.full((3,), 0.5, device=DEVICE)
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.is_merged = not mode
            self.w.data += -self.delta if mode else self.delta
        return super().train(mode)

    def forward(self, x):
        return x * (self.w if self.is_merged else self.w + self.delta)


def test_an_adapter_stays_merged(any_backend, jit):
    module, x = MergesForEvaluation().to(DEVICE).eval(), normal(3)
    f = make_primitive(module, backend=any_backend)
    assert_close(jit(f.apply)(f.params(), x), x * 1.5)
    assert module.is_merged and module.w.tolist() == [1.5] * 3


def test_a_memoised_table_serves_jax_and_then_torch(any_backend, jit):
    base, x = torch.arange(3.0, device=DEVICE), normal(3)
    table = functools.lru_cache(lambda: base.exp())
    f = make_primitive(lambda x: (x * table()).sum(), backend=any_backend)
    assert_close(jit(jax.grad(f))(x), base.exp())
    assert_close(table() + 1, base.exp() + 1)


def counted_through_a_view(count, x):
    count[0].add_(1)
    return x * count[0].item()


def assigned_through_data(count, x):
    count.data = x * 2
    return x


@pytest.mark.parametrize("code", [counted_through_a_view, assigned_through_data])
def test_a_write_to_a_captured_tensor_is_refused_before_it_happens(code):
    count = torch.zeros(3, device=DEVICE)
    with pytest.raises(UnsupportedCodeError, match="writes to a tensor that it captured"):
        jax.jit(make_primitive(lambda x: code(count, x)))(normal(3))
    assert count.tolist() == [0, 0, 0]


class Rotary(nn.Module):
    def __init__(self, is_lazy):
        super().__init__()
        self.w, self.is_lazy = nn.Parameter(torch.ones(3)), is_lazy
        self.register_buffer("angles", None if is_lazy else torch.zeros(3), persistent=False)

    def forward(self, x):
        if not self.is_lazy:
            self.angles.copy_(torch.arange(3.0, device=x.device))
        elif self.angles is None:
            self.angles = torch.arange(3.0, device=x.device)
        return x * self.w * self.angles.cos()


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_scratch_buffer_trains_through_apply(is_lazy, any_backend, jit):
    module, x, params = Rotary(is_lazy).to(DEVICE).train(), normal(3), {"w": normal(3, seed=1)}
    step = jit(value_and_grad(make_primitive(module, backend=any_backend), x))
    assert_close(step(params), torch_gradients(module, params, x))
