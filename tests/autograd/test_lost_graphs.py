"""Results that autograd's graph does not lead to."""

import os
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal

REBUILT = {
    "item": lambda x: x.new_tensor((x * x).sum().item()),
    "tolist": lambda x: x.new_tensor((x * x).tolist()).sum(),
    "tolist_after_a_mask": lambda x: x.new_tensor(sum(x[x < 100].tolist())),
    "float": lambda x: x.new_tensor(sum(float(element) for element in x * x)),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", REBUILT)
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_result_that_is_rebuilt_from_numbers_has_no_derivative(name, derivative, jit):
    f = make_primitive(REBUILT[name])
    with pytest.raises(Exception, match="not connected to the inputs"):
        jax.block_until_ready(jit(derivative(f))(normal(3)))


def test_a_number_that_is_only_a_part_of_the_result_is_a_constant(jit):
    x = normal(3)
    f = make_primitive(lambda x: (x * x.max().item()).sum())
    assert_close(jit(jax.grad(f))(x), jnp.full(3, x.max()))


def test_a_list_of_constants_leaves_a_derivative_of_zero(jit):
    f = make_primitive(lambda x: x.new_tensor(x.detach().tolist()).sum())
    assert_close(jit(jax.grad(f))(normal(3)), jnp.zeros(3))


@pytest.mark.parametrize("stop", [torch.detach, lambda x: x.data, torch.no_grad()(torch.clone)])
def test_a_switch_that_is_out_of_reach_moves_a_stop(stop, monkeypatch, any_backend):
    def code(x, y):
        x, y = (stop(x), y) if os.environ["FROZEN"] == "x" else (x, stop(y))
        return (x * y).sum()

    f, x = make_primitive(code, backend=any_backend), jnp.ones(2)
    for frozen, expected in ("x", (0 * x, x)), ("y", (x, 0 * x)):
        monkeypatch.setenv("FROZEN", frozen)
        assert_close(jax.grad(f, (0, 1))(x, x), expected)


def test_a_result_from_no_grad_has_zero_derivative_and_one_warning(any_backend, jit):
    f = make_primitive(torch.no_grad()(lambda x: (x * x).sum()), backend=any_backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert_close(jit(jax.grad(f))(normal(3)), jnp.zeros(3))
    assert sum("under no_grad" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:The derivative is zero")
@pytest.mark.parametrize("code", [lambda x: x.detach().sum(), lambda x: (x > 0).float().sum()])
def test_a_result_that_is_cut_off_on_purpose_has_zero_derivative(code, any_backend, jit):
    f = make_primitive(code, backend=any_backend)
    assert_close(jit(jax.grad(f))(normal(3)), jnp.zeros(3))


class RarelyUpdated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(2, device=DEVICE))

    def forward(self, x):
        if x.sum() > 100:
            self.running_mean = self.running_mean + x
        return x * x


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_buffer_that_gains_a_gradient_on_another_branch_is_an_error(backend):
    f = make_primitive(RarelyUpdated(), backend=backend)

    def loss(x):
        y, buffers = f.apply_stateful({}, f.buffers(), x)
        return (y + buffers["running_mean"]).sum()

    gradient = jax.jit(jax.grad(loss))
    for _ in range(3):
        assert_close(gradient(jnp.ones(2)), jnp.full(2, 2.0))
    with pytest.raises(Exception, match="'running_mean' has a gradient"):
        gradient(jnp.full(2, 100.0)).block_until_ready()
