"""`jaxtorch_prim.equinox.TorchModule` against plain PyTorch."""

import copy
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

from jaxtorch_prim.equinox import TorchModule
from layer_cases import Tied, gradients, normalised_net, published, stacked, trained_copy
from support import DEVICE, assert_close, normal, tensor

SGD = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))


def descend(model, grads):
    params = eqx.filter(model, eqx.is_inexact_array)
    return eqx.apply_updates(model, SGD.update(grads, SGD.init(params), params)[0])


def test_training_matches_pytorch_and_writes_back(backend):
    net, x, traces = normalised_net(), normal(8, 3), []
    before, expected = copy.deepcopy(net.state_dict()), trained_copy(net, x, 3, 0.1, 0.5)
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([TorchModule(net, backend=backend)])

    def loss(model, state):
        y, state = model(x, state)
        return (y**2).mean(), state

    @eqx.filter_jit
    def step(model, state):
        traces.append(None)
        grads, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        return descend(model, grads), state

    for _ in range(3):
        model, state = step(model, state)
    assert len(traces) == 1
    assert_close(net.state_dict(), before, 0, 0)
    y, state = eqx.nn.inference_mode(model)(x, state)
    assert_close(y, expected.eval()(tensor(x)))
    assert model[0].write_back(state) is net
    assert_close(net.state_dict(), expected.state_dict())


def test_without_a_state_buffers_and_frozen_parameters_are_constants():
    net, x = normalised_net().eval(), normal(8, 3)
    expected, layer = trained_copy(net, x, 1, 0.1, 0.5), TorchModule(net)
    assert layer.inference and not layer.is_stateful()
    assert len(jax.tree.leaves(eqx.filter(layer, eqx.is_array))) == len(gradients(net))
    grads = eqx.filter_jit(eqx.filter_grad(lambda layer: (layer(x) ** 2).mean()))(layer)
    descend(layer, grads).write_back()
    assert_close(net.state_dict(), expected.state_dict())


def test_gradients_flow_through_to_native_layers():
    layer, x = TorchModule(nn.Linear(4, 2).to(DEVICE)), normal(5, 3)
    native = eqx.nn.Linear(4, 2, key=jax.random.key(0))
    weights = layer.parameters["weight"], layer.parameters["bias"]
    native = eqx.tree_at(lambda m: (m.weight, m.bias), native, weights)

    def gradient_of_first(last):
        model = eqx.nn.Sequential([eqx.nn.Linear(3, 4, key=jax.random.key(1)), last])
        return eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).sum())(model)[0]

    assert_close(gradient_of_first(layer), gradient_of_first(native))


def test_a_tied_weight_is_one_leaf_under_partition_and_plain_jit():
    net, tokens = Tied().to(DEVICE), jnp.array([1, 4, 0, 1])
    params, static = eqx.partition(TorchModule(net), eqx.is_array)
    grads = jax.jit(jax.grad(lambda p: eqx.combine(p, static)(tokens, scale=2.0).sum()))(params)
    net(tensor(tokens), scale=2.0).sum().backward()
    assert_close(grads.parameters, gradients(net))


def test_state_that_does_not_change_is_shared_by_the_rows_of_a_vmap():
    net, tokens = Tied().to(DEVICE), jnp.array([[1, 4, 0, 1], [2, 2, 3, 0]])
    layer, state = eqx.nn.make_with_state(TorchModule)(net)
    y, state = jax.vmap(layer, (0, None), (0, None))(tokens, state)
    assert_close(y, net(tensor(tokens)))
    assert_close(state.get(layer.index)["buffers"], dict(net.named_buffers()))


def test_the_key_decides_the_random_numbers():
    model, x = eqx.nn.Sequential([TorchModule(nn.Dropout(0.5))]), jnp.ones(64)
    call = eqx.filter_jit(lambda model, seed: model(x, key=jax.random.key(seed)))
    first = call(model, jnp.array(0))
    assert set(first.tolist()) == {0, 2} and (first != call(model, jnp.array(1))).any()
    assert_close(model(x, key=jax.random.key(0)), first)
    assert_close(eqx.nn.inference_mode(model)(x), x)
    with pytest.raises(RuntimeError, match="pass key=, or use inference_mode"):
        model(x)


def test_scan_over_a_stack_matches_the_modules_in_turn():
    nets, x = [normalised_net() for _ in range(3)], normal(8, 3)
    copies = copy.deepcopy(nets)
    layers, state = eqx.nn.make_with_state(TorchModule.stack)(nets)
    params, static = eqx.partition(layers, eqx.is_array)

    def step(x, row):
        return eqx.combine(row[0], static)(x, row[1])

    def loss(params, state):
        y, state = jax.lax.scan(step, x, (params, state))
        return (y**2).sum(), state

    grads, state = jax.jit(jax.grad(loss, has_aux=True))(params, state)
    nn.Sequential(*copies)(tensor(x)).square().sum().backward()
    assert_close(grads.parameters, stacked(map(gradients, copies)), 1e-4, 1e-5)
    assert layers.write_back(state) == nets
    assert_close([net.state_dict() for net in nets], [net.state_dict() for net in copies])


def test_vmap_over_a_stack_is_an_ensemble():
    nets, tokens = [Tied().to(DEVICE) for _ in range(3)], jnp.array([1, 4, 0, 1])
    layers = TorchModule.stack(nets)
    y = eqx.filter_vmap(lambda layer: layer(tokens))(layers)
    assert_close(y, torch.stack([net(tensor(tokens)) for net in nets]))
    with pytest.raises(ValueError, match="Write back the whole stack"):
        jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, layers).write_back()


@pytest.mark.parametrize("make", [lambda k: {"k": k}, lambda k: functools.partial(pow, exp=k)])
def test_stacked_modules_must_have_the_same_settings(make):
    nets = [nn.Linear(2, 2, device=DEVICE) for _ in range(3)]
    for net, k in zip(nets, (1, 1, 2), strict=True):
        net.setting = make(k)
    assert TorchModule.stack(nets[:2]).parameters["bias"].shape == (2, 2)
    with pytest.raises(ValueError, match=r"'setting.+' is 1 in module 0 and 2 in module 2"):
        TorchModule.stack(nets)


def test_serialised_leaves_restore_into_a_new_module(tmp_path):
    net, x = normalised_net(), normal(8, 3)
    layer, state = eqx.nn.make_with_state(TorchModule)(net)
    _, state = layer(x, state=state)
    net(tensor(x))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", (layer, state))
    like = eqx.filter_eval_shape(lambda: eqx.nn.make_with_state(TorchModule)(normalised_net()))
    layer, state = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", like)
    assert_close(layer.write_back(state).state_dict(), net.state_dict())


def test_a_missing_state_is_an_error_that_names_the_fix():
    x = normal(8, 3)
    with pytest.raises(RuntimeError, match="make_with_state"):
        TorchModule(normalised_net())(x)
    layer, _ = eqx.nn.make_with_state(TorchModule)(normalised_net().eval())
    for use in (lambda: layer(x), layer.write_back):
        with pytest.raises(ValueError, match="Pass that state"):
            use()
    layers = TorchModule.stack([normalised_net().eval() for _ in "ab"])
    with pytest.raises(ValueError, match=r"'3\.bias' differs between the stacked modules"):
        eqx.filter_vmap(lambda layer: layer(x))(layers)


def test_wrong_uses_are_errors_that_name_the_fix():
    with pytest.raises(TypeError, match=r"needs an nn\.Module instance"):
        TorchModule(torch.sin)
    with pytest.raises(TypeError, match="filter_jit"):
        jax.jit(lambda layer: layer(normal(2)))(TorchModule(nn.Tanh()))
    with pytest.warns(UserWarning, match=r"TorchModule\.stack"):
        eqx.filter_vmap(lambda _: TorchModule(nn.Linear(2, 2)))(jnp.arange(2))


def test_the_example_trains_each_member_as_pytorch_would_alone(example):
    script, x, y = example("equinox_ensemble"), normal(16, 1), normal(16, 1, seed=1)
    nets = [script.make_net() for _ in range(3)]
    alone = copy.deepcopy(nets)
    for net in alone:
        optimizer = torch.optim.Adam(net.parameters(), 2e-2)
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(tensor(x)), tensor(y)).backward()
            optimizer.step()
    script.train(nets, x, y, steps=10).write_back()
    assert_close([n.state_dict() for n in nets], [n.state_dict() for n in alone], 1e-4, 1e-5)


def test_mixed_modes_last_until_one_is_set():
    net, x = nn.Sequential(nn.Linear(3, 4)).eval().append(nn.Dropout(1.0)).to(DEVICE), normal(2, 3)
    layer, call = TorchModule(net), eqx.filter_jit(lambda layer: layer(x, key=jax.random.key(0)))
    assert not call(layer).any()
    assert_close(call(eqx.nn.inference_mode(layer)), net.eval()(tensor(x)))


def test_a_meta_module_is_read_sharded_and_scanned(tmp_path):
    (net, blank, options), x = published(tmp_path), normal(8, 4)
    layer, state = eqx.nn.make_with_state(TorchModule)(blank, **options)
    assert state.get(layer.index)["frozen"]["0.bias"].sharding.spec == jax.P(None, "x")

    def loss(layer):
        y, new_state = layer(x, state)
        return jnp.sin(y).sum(), new_state

    grads, state = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(layer)
    net(tensor(x)).sin().sum().backward()
    assert_close(grads.parameters, stacked(map(gradients, net)), 1e-3, 1e-4)
    assert_close(dict(layer.write_back(state).state_dict()), dict(net.state_dict()), 1e-4, 1e-5)


def test_buffers_from_a_checkpoint_never_give_way_to_the_modules_own(tmp_path):
    net, _, _ = published(tmp_path)
    with pytest.raises(ValueError, match=r"comes from checkpoint=.*make_with_state"):
        TorchModule(net.eval(), checkpoint=tmp_path)(normal(8, 4))


def test_a_buffer_that_a_load_hook_computes_is_in_the_state(tmp_path):
    class Normalised(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("norm", torch.ones(4), persistent=False)
            self.register_load_state_dict_post_hook(Normalised.refresh)

        def refresh(self, _):
            self.norm = self.weight.detach().norm(dim=1)

        def forward(self, x):
            return super().forward(x) / self.norm

    torch.save((net := Normalised()).state_dict(), path := tmp_path / "net.pt")
    net.load_state_dict(torch.load(path))
    layer, state = eqx.nn.make_with_state(TorchModule)(Normalised(), checkpoint=path)
    x = normal(3, 4)
    assert_close(layer(x, state)[0], net(tensor(x).cpu()))
    with pytest.raises(ValueError, match="'norm' comes from checkpoint="):
        TorchModule(Normalised(), checkpoint=path)(x)
