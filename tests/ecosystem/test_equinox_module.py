"""Equinox models as torch modules."""

import equinox as eqx
import jax
import pytest
import torch
from module_cases import check_copies, check_learns

from jaxtorch_prim import errors, make_torch_module
from support import assert_close, normal, tensor

KEY = jax.random.key(0)


class Net(eqx.Module):
    layers: eqx.nn.Sequential

    def __init__(self, rate):
        norm = eqx.nn.BatchNorm(8, "batch", mode="ema")
        last = eqx.nn.MLP(8, 2, 8, 1, key=KEY)
        self.layers = eqx.nn.Sequential(
            [eqx.nn.Linear(4, 8, key=KEY), norm, eqx.nn.Dropout(rate), last]
        )

    def __call__(self, x, state, *, key):
        def one(x, key):
            return self.layers(x, state, key=key)

        return jax.vmap(one, 0, (0, None), "batch")(x, jax.random.split(key, len(x)))


def test_it_steps_as_the_model_does_in_both_modes():
    (model, state), x = eqx.nn.make_with_state(Net)(0.0), normal(6, 4)
    module = make_torch_module((model, state))

    @eqx.filter_value_and_grad(has_aux=True)
    def loss(model, state):
        y, state = model(x, state, key=KEY)
        return jax.numpy.sin(y).sum(), state

    for training in True, True, False:
        module.train(training).zero_grad()
        found = module(tensor(x)).sin().sum()
        found.backward()
        (expected, state), gradients = loss(eqx.nn.inference_mode(model, not training), state)
        assert_close(found, expected, 1e-4)
        gradient = module.get_parameter("layers.layers.0.weight").grad
        assert_close(gradient, gradients.layers[0].weight, 1e-4, 1e-5)
        assert_close(list(module.buffers()), jax.tree.leaves(state))


def test_copies_optimisers_and_dropout():
    module, x = make_torch_module(Net(0.2)), tensor(normal(6, 4))
    check_learns(module, x)
    check_copies(module, x)
    assert not torch.equal(module(x), module(x))
    assert torch.equal(module.eval()(x), module(x))


def test_a_model_of_one_example_runs_under_torch_vmap():
    model, x = eqx.nn.MLP(4, 2, 8, 2, key=KEY), normal(6, 4)
    assert_close(torch.vmap(make_torch_module(model))(tensor(x)), jax.vmap(model)(x))


def test_what_is_no_whole_model_is_refused():
    with pytest.raises(errors.InvalidTypeError, match=r"Pass \(model, state\)"):
        make_torch_module(eqx.nn.make_with_state(Net)(0.0)[0])
    with pytest.raises(errors.InvalidTypeError, match="use make_torch_function"):
        make_torch_module(jax.nn.relu)


def test_one_layer_can_have_another_mode():
    module, x = make_torch_module(eqx.nn.make_with_state(Net)(0.5)), tensor(normal(6, 4))
    module(x)
    module.get_submodule("layers.layers.1").eval()
    before = [buffer.clone() for buffer in module.buffers()]
    assert not torch.equal(module(x), module(x))
    assert_close(list(module.buffers()), before, 0, 0)
