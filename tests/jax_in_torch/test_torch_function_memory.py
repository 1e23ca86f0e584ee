"""What make_torch_function saves, shares and frees."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function
from support import DEVICE


def randn(*shape, dtype=torch.float32, requires_grad=True):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=requires_grad)


def scalar(value):
    return torch.tensor(value, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("disable_jit", [False, True])
def test_writing_to_inputs_and_results_changes_no_gradient(disable_jit):
    kept = jnp.ones(64)
    function = make_torch_function(lambda x, c: (jnp.exp(x), x * c, x, x, kept))
    leaf, c = randn(64), randn(64, requires_grad=False)
    expected = leaf.exp() + c + 2
    x = leaf.clone()
    with jax.disable_jit(disable_jit):
        results = function(x, c)
    total = sum(results).sum()
    with torch.no_grad():
        for n, tensor in enumerate([x, c, *results]):
            tensor.fill_(n)
    assert [tensor[0] for tensor in [x, c, *results]] == list(range(7))
    assert (kept == 1).all()
    assert_close(torch.autograd.grad(total, leaf, retain_graph=True)[0], expected)
    (first,) = torch.autograd.grad(total, leaf, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), leaf)[0], leaf.exp())


def test_a_result_never_aliases_an_input():
    x = torch.ones(64, device=DEVICE)
    make_torch_function(lambda x: x)(x).zero_()
    assert (x == 1).all()


def test_in_place_operators_on_a_result_are_differentiated():
    x = randn(8)
    make_torch_function(jnp.exp)(x).mul_(3).sum().backward()
    assert_close(x.grad, 3 * x.exp())


# Only its residual has the shape (123,).
widened = make_torch_function(lambda x: jnp.sin(x * jnp.ones(123)).sum())


def live_residuals():
    return sum(array.shape == (123,) for array in jax.live_arrays())


def test_backward_frees_the_residuals_while_the_loss_lives():
    loss = widened(scalar(1.0))
    assert live_residuals() > 0
    loss.backward()
    assert live_residuals() == 0


def test_torch_checkpoint_drops_the_residuals():
    loss = checkpoint(widened, x := scalar(1.0), use_reentrant=False)
    assert live_residuals() == 0
    loss.backward()
    assert_close(x.grad, 123 * x.cos())


def test_a_dropped_function_is_freed():
    def square(x):
        return x * x

    make_torch_function(square)(randn(2)).sum().backward()
    reference = weakref.ref(square)
    del square
    gc.collect()
    assert reference() is None


def test_wrappers_of_one_function_compile_once_and_let_it_die(compilations):
    def function(x):
        return jnp.sin(x).sum()

    x = torch.randn(3, device=DEVICE, requires_grad=True)
    make_torch_function(function)(x).backward()
    compilations.clear()
    y, reference = make_torch_function(function)(x), weakref.ref(function)
    del function
    y.backward()
    assert not compilations
    assert_close(x.grad, 2 * x.cos())
    del y
    gc.collect()
    assert reference() is None
