"""Buffers that do what an array in a loop's state cannot."""

import types

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def stateful(step, backend="auto", **buffers):
    module = nn.Module()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return make_primitive(module, method=step, backend=backend)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def average(module, x):
    module.mean = 0.5 * module.mean + x
    return x


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_a_new_value_that_its_buffer_cannot_hold_is_refused(dtype, backend):
    f = stateful(average, backend, mean=zeros(2, dtype=dtype))
    with pytest.raises(RuntimeError, match=r"'mean' goes from .* Register and pass it as torch.f"):
        f.apply_stateful({}, f.buffers(), normal(2))


def test_a_narrower_new_value_keeps_its_buffer_s_dtype(backend):
    def keep_sign(module, x):
        module.sign = x > 0
        return x

    f, x = stateful(keep_sign, backend, sign=zeros(4)), normal(4)
    sign = f.apply_stateful({}, f.buffers(), x)[1]["sign"]
    assert sign.dtype == jnp.float32
    assert_close(sign, x > 0)


def test_one_tensor_under_two_names_must_stay_one(backend):
    def add_twice(module, x):
        module.mean.add_(x)
        return module.square.add_(x) * 1

    shared, x = zeros(2), normal(2)
    f = stateful(add_twice, backend, mean=shared, square=shared)
    assert_close(f.apply_stateful({}, f.buffers(), x), (2 * x, {"mean": 2 * x}))
    f = stateful(average, backend, mean=shared, square=shared)
    with pytest.raises(RuntimeError, match="'mean' is registered twice"):
        f.apply_stateful({}, f.buffers(), x)


def test_a_write_to_a_buffer_that_overlaps_another_is_refused(backend):
    def add(module, x):
        module.keys.add_(x)
        return module.other * 1

    cache, x = zeros(3, 2), normal(3)
    f = stateful(add, backend, keys=cache[:, 0], other=cache[1:])
    with pytest.raises(RuntimeError, match="'keys', which shares memory with 'other'"):
        f.apply_stateful({}, f.buffers(), x)
    f = stateful(add, backend, keys=cache[:, 0], other=cache[:, 1])
    assert_close(f.apply_stateful({}, f.buffers(), x), (0 * x, {"keys": x, "other": 0 * x}))


def accumulate_when_large(module, x):
    if x > 1:
        module.total = module.total + x * x
    return x.sin()


DERIVATIVES = {
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones(()),))[1],
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x[None])[0]),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(x[None])[0],
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_gradient_through_a_buffer_on_an_unseen_branch_is_never_dropped(name, jit):
    f = stateful(accumulate_when_large, total=zeros())
    buffers = f.buffers()

    def loss(x):
        y, new = f.apply_stateful({}, buffers, x)
        return y + new["total"]

    derivative = jit(DERIVATIVES[name](loss))
    assert_close(derivative(jnp.float32(0.5)), jnp.cos(0.5))
    assert_close(derivative(jnp.float32(3)), jnp.cos(3.0) + 6)


def test_a_loop_differentiates_through_some_buffers_of_code_that_does_not_trace():
    def step(module, x):
        if module.count > 0:
            x = F.batch_norm(x, module.running_mean, module.running_var, training=True).sin()
            module.hidden = (module.hidden + x).tanh()
        module.count += 1
        logits = module.hidden * float(module.gain.cpu().numpy()) + x
        return F.cross_entropy(logits, logits.argmin(1), weight=module.weight)

    own = {"count": zeros(dtype=torch.int64), "hidden": zeros(3, 2), "gain": zeros() + 2}
    own |= {"running_mean": zeros(2), "running_var": zeros(2) + 1, "weight": zeros(2) + 3}
    f, xs = stateful(step, **own), normal(4, 3, 2)

    def loss(xs):
        return jax.lax.scan(lambda b, x: f.apply_stateful({}, b, x)[::-1], f.buffers(), xs)[1].sum()

    gradient = jax.block_until_ready(jax.grad(loss)(xs))
    twin, leaf = types.SimpleNamespace(**own), tensor(xs, requires_grad=True)
    sum(step(twin, x) for x in leaf).backward()
    assert_close(gradient, leaf.grad, 1e-4, 1e-5)


def test_new_buffers_keep_the_order_that_they_came_in():
    f = make_primitive(nn.BatchNorm1d(3, device=DEVICE))
    assert list(f.apply_stateful({}, f.buffers(), normal(4, 3))[1]) == list(f.buffers())
