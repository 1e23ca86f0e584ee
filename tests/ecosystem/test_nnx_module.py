"""Flax NNX models as torch modules."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from module_cases import check_copies, check_learns
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import errors, make_torch_module
from support import assert_close, normal, require_library, tensor

nnx = require_library("flax.nnx")


class Net(nnx.Module):
    def __init__(self, rngs):
        self.type = nnx.Linear(4, 8, rngs=rngs)  # The name of a member of torch's modules.
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.heads = nnx.List([nnx.Linear(8, 2, rngs=rngs)])

    def __call__(self, x, *, scale=1):
        return scale * self.heads[0](self.dropout(nnx.relu(self.norm(self.type(x)))))


def test_it_steps_as_the_model_does_in_both_modes():
    model, x = Net(nnx.Rngs(0)), normal(6, 4)
    module = make_torch_module(model)
    for training in True, True, False, True:
        module.train(training).zero_grad()
        model.train() if training else model.eval()
        y = module(tensor(x), scale=2)
        y.sin().sum().backward()
        loss, gradients = nnx.value_and_grad(lambda m: jnp.sin(m(x, scale=2)).sum())(model)
        assert_close(y.sin().sum(), loss, 1e-4)
        assert_close(module.type_.kernel.grad, gradients.type.kernel[...], 1e-4, 1e-5)
        assert_close(module.norm.mean, model.norm.mean[...])
    parameters = {"norm.bias", "norm.scale", "type_.bias", "type_.kernel"}
    assert {n for n, _ in module.named_parameters()} == parameters | {
        "heads.0.bias",
        "heads.0.kernel",
    }


def test_one_layer_can_have_another_mode():
    model, x = Net(nnx.Rngs(0)), normal(6, 4)
    module = make_torch_module(model)
    for choose in (
        lambda net: net.norm.eval(),
        lambda net: net.train(),
        lambda net: (net.eval(), net.norm.train()),
    ):
        choose(model), choose(module)
        assert_close(module(tensor(x)), model(x), 1e-4, 1e-5)
        assert_close(module.norm.mean, model.norm.mean[...])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_each_call_s_mask_again(use_reentrant):
    module, x = make_torch_module(Net(nnx.Rngs(0))), tensor(normal(6, 4), requires_grad=True)
    twin = copy.deepcopy(module)
    results = [checkpoint(module, x, use_reentrant=use_reentrant) for _ in "ab"]
    (results[0] * results[1]).sum().backward()
    (twin(x) * twin(x)).sum().backward()
    assert_close(module.type_.kernel.grad, twin.type_.kernel.grad, 1e-4, 1e-5)
    assert_close(module(x), twin(x), 1e-4, 1e-5)


def test_a_checkpoint_that_drops_the_random_state_is_refused_if_the_model_draws():
    module, x = make_torch_module(Net(nnx.Rngs(0))), tensor(normal(6, 4))

    def step():
        y = checkpoint(module, x, use_reentrant=True, preserve_rng_state=False)
        y.sum().backward()

    x.requires_grad_()
    with pytest.raises(errors.UnsupportedCodeError, match="preserve_rng_state"):
        step()
    module.eval()
    step()


def test_copies_and_optimisers():
    module, x = make_torch_module(Net(nnx.Rngs(0))), tensor(normal(6, 4))
    check_learns(module, x)
    check_copies(module, x)


def test_it_starts_in_the_models_mode_and_works_under_torch_func():
    model, x = Net(nnx.Rngs(0)), normal(3, 6, 4)
    model.eval()
    module = make_torch_module(model)
    assert not module.training
    assert_close(torch.vmap(module)(tensor(x)), jax.vmap(model)(x))
    zeros = {name: torch.zeros_like(p) for name, p in module.named_parameters()}
    assert not torch.func.functional_call(module, zeros, tensor(x)).any()


def test_a_tied_parameter_is_one_and_python_state_is_refused():
    class Counting(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Param(jnp.ones(1))
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            return x

    module = make_torch_module(Counting())
    assert len(list(module.parameters())) == 1
    with pytest.raises(errors.UnsupportedCodeError, match="changes a plain attribute"):
        module(tensor(normal(1)))
