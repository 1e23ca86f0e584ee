import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def normalised():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).to(DEVICE)


def assert_unchanged(module, before):
    assert_close(module.state_dict(), before.state_dict(), 0, 0)
    assert all(p.grad is None for p in module.parameters())


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_statistics_advance_by_exactly_one_step(wrap, momentum, backend, jit):
    module, x = normalised(), normal(5, 3)
    module[1].momentum = momentum
    before, twin = copy.deepcopy(module), copy.deepcopy(module)
    # A cumulative average reads its step count as a Python number.
    f = make_primitive(module, backend="auto" if backend == "graph" and not momentum else backend)

    def loss(params, buffers):
        y, buffers = f.apply_stateful(params, buffers, x)
        return (y * x).sum(), buffers

    step = jit(jax.value_and_grad(wrap(loss), has_aux=True))
    (value, buffers), grads = step(f.params(), f.buffers())
    expected = (twin(tensor(x)) * tensor(x)).sum()
    expected.backward()
    assert_close((value, buffers), (expected, dict(twin.named_buffers())))
    assert_close(grads, {name: p.grad for name, p in twin.named_parameters()}, atol=1e-5)
    assert_unchanged(module, before)


def test_statistics_carry_through_a_differentiated_scan(backend):
    module, xs = normalised(), normal(3, 5, 3)
    f, twin = make_primitive(module, backend=backend), copy.deepcopy(module)

    def loss(params):
        buffers, ys = jax.lax.scan(
            lambda b, x: f.apply_stateful(params, b, x)[::-1], f.buffers(), xs
        )
        return (ys * xs).sum(), buffers

    grads, buffers = jax.grad(loss, has_aux=True)(f.params())
    sum((twin(x) * x).sum() for x in tensor(xs)).backward()
    assert_close(buffers, dict(twin.named_buffers()))
    assert_close(grads, {name: p.grad for name, p in twin.named_parameters()}, atol=1e-5)


def test_each_mapped_batch_gets_its_own_statistics(backend):
    module, xs = normalised(), normal(2, 5, 3)
    f = make_primitive(module, backend=backend)
    ys, buffers = jax.vmap(lambda x: f.apply_stateful({}, f.buffers(), x))(xs)
    for i, x in enumerate(xs):
        twin = copy.deepcopy(module)
        assert_close(ys[i], twin(tensor(x)))
        assert_close({name: b[i] for name, b in buffers.items()}, dict(twin.named_buffers()))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(3))

    def forward(self, x):
        y = x * self.mean
        self.mean = 0.5 * self.mean + 0.5 * x.detach()
        return y


def test_buffer_that_is_reassigned(backend, jit):
    f, x = make_primitive(Average().to(DEVICE), backend=backend), normal(3)
    y, buffers = jit(f.apply_stateful)({}, {"mean": jnp.full(3, 2.0)}, x)
    assert_close((y, buffers), (2 * x, {"mean": 1 + 0.5 * x}))


@pytest.mark.parametrize("make", [normalised, Average])
def test_updating_buffers_needs_apply_stateful(make, backend, jit):
    module = make().to(DEVICE)
    f, before = make_primitive(module, backend=backend), copy.deepcopy(module)
    with pytest.raises(Exception, match="apply_stateful"):
        jit(f)(normal(3, 3)).block_until_ready()
    assert_unchanged(module, before)


def test_modes_are_wrappers_on_the_same_weights(backend):
    module, x = normalised(), normal(5, 3)
    f = make_primitive(module, backend=backend)
    assert f.eval() is f.eval() is f.train().eval() and f.train() is f.eval().train()
    y, buffers = f.eval().apply_stateful({}, f.buffers(), x)
    assert module.training
    assert_close(buffers, f.buffers(), 0, 0)
    assert_close(y, module.eval()(tensor(x)))
    assert_close(f.train().apply_stateful({}, buffers, x)[0], module.train()(tensor(x)))


def test_changing_the_mode_after_wrapping_warns_and_changes_nothing(backend):
    module, x = normalised().eval(), normal(5, 3)
    f, expected = make_primitive(module, backend=backend), module(tensor(x))
    module.train()
    with pytest.warns(UserWarning, match=r"f\.train\(\) or f\.eval\(\)"):
        assert_close(f(x), expected)


def test_frozen_submodule_keeps_its_own_mode(backend):
    module, x = normalised(), normal(5, 3)
    module[1].eval()
    assert_close(make_primitive(module, backend=backend)(x), module(tensor(x)))


def test_renormalising_embedding_is_refused(backend, jit):
    module = nn.Embedding(4, 8, max_norm=1).to(DEVICE)
    f, before = make_primitive(module, backend=backend), copy.deepcopy(module)
    for call in (f, lambda i: f.apply(f.params(), i)):
        with pytest.raises(Exception, match="writes to the parameter 'weight'"):
            jit(call)(jnp.arange(3)).block_until_ready()
    assert_unchanged(module, before)


@pytest.mark.parametrize("counts_batches", [True, False])
def test_captured_batch_norm_is_refused(counts_batches, backend, jit):
    module = nn.BatchNorm1d(3).to(DEVICE)
    if not counts_batches:
        module.num_batches_tracked = None
    f, before = make_primitive(lambda x: module(x), backend=backend), copy.deepcopy(module)
    with pytest.raises(Exception, match="apply_stateful"):
        jit(f)(normal(5, 3)).block_until_ready()
    assert_unchanged(module, before)


def test_captured_module_that_reassigns_a_buffer_is_refused(backend):
    module = Average().to(DEVICE)
    f, before = make_primitive(lambda x: module(x), backend=backend), copy.deepcopy(module)
    with pytest.raises(Exception, match="apply_stateful"):
        jax.jit(f)(normal(3)).block_until_ready()
    assert_unchanged(module, before)
