"""`jaxtorch_prim.nnx.TorchModule` against plain PyTorch."""

import copy
import pickle
import types
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

from layer_cases import Tied, gradients, normalised_net, published, stacked, trained_copy
from support import DEVICE, assert_close, normal, require_library, tensor

require_library("flax.nnx")

from flax import errors, nnx  # noqa: E402

from jaxtorch_prim import make_torch_function  # noqa: E402
from jaxtorch_prim.errors import UnsupportedCodeError  # noqa: E402
from jaxtorch_prim.nnx import FrozenParam, TorchModule  # noqa: E402


def values(layer, kind, group="parameters"):
    return nnx.to_pure_dict(nnx.state(layer, kind))[group]


def buffers(layer):
    return values(layer, nnx.BatchStat, "buffers")


def test_weights_are_variables_of_the_native_kinds():
    net = normalised_net()
    layer = TorchModule(net)
    assert_close(buffers(layer), dict(net.named_buffers()))
    assert_close(values(layer, FrozenParam), {"3.bias": net[3].bias})
    assert set(values(layer, nnx.Param)) == set(gradients(net))


def test_training_matches_pytorch_and_writes_back(backend):
    net, x = normalised_net(), normal(8, 3)
    before, expected = copy.deepcopy(net.state_dict()), trained_copy(net, x, 3, 0.1, 0.5)
    model = nnx.Sequential(TorchModule(net, backend=backend))
    sgd = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))
    optimizer = nnx.Optimizer(model, sgd, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    for _ in range(3):
        step(model, optimizer)
    assert_close(net.state_dict(), before, 0, 0)
    model.eval()
    assert_close(model(x), expected.eval()(tensor(x)))
    assert model.layers[0].write_back() is net
    assert_close(net.state_dict(), expected.state_dict())


def test_gradients_flow_through_to_native_layers():
    net, x = nn.Linear(4, 2).to(DEVICE), normal(5, 3)
    native = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    native.kernel[...], native.bias[...] = (jnp.array(p.tolist()).T for p in net.parameters())

    def gradient_of_first(last):
        model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(1)), nnx.tanh, last)
        return nnx.grad(lambda model: (model(x) ** 2).sum())(model)["layers"][0]

    assert_close(gradient_of_first(TorchModule(net)), gradient_of_first(native))


def test_split_and_merge_under_plain_jit_trace_once():
    net, x, traces = normalised_net(), normal(8, 3), []
    graphdef, state = nnx.split(TorchModule(net))

    @jax.jit
    def run(graphdef, state):
        traces.append(None)
        layer = nnx.merge(graphdef, state)
        return layer(x), *nnx.split(layer)

    for _ in range(3):
        y, graphdef, state = run(graphdef, state)
        assert_close(y, net(tensor(x)))
    assert_close(buffers(nnx.merge(graphdef, state)), dict(net.named_buffers()))
    assert len(traces) == 1


def test_a_tied_weight_is_one_variable_and_constant_buffers_allow_a_closure():
    net, tokens = Tied().to(DEVICE), jnp.array([[1, 4, 0, 1], [2, 2, 3, 0]])
    layer = TorchModule(net)
    grads = nnx.grad(lambda layer: layer(tokens, scale=2.0).sum())(layer)
    net(tensor(tokens), scale=2.0).sum().backward()
    assert_close(nnx.to_pure_dict(grads)["parameters"], gradients(net))
    assert_close(jax.jit(jax.vmap(layer))(tokens), net(tensor(tokens)))


def test_layers_can_share_a_variable():
    first, second, x = nn.Linear(3, 3).to(DEVICE), nn.Linear(3, 3).to(DEVICE), normal(2, 3)
    model = nnx.Sequential(TorchModule(first), TorchModule(second))
    model.layers[1].parameters["weight"] = model.layers[0].parameters["weight"]
    second.weight = first.weight
    second(first(tensor(x))).sum().backward()
    grads = nnx.to_pure_dict(nnx.jit(nnx.grad(lambda model: model(x).sum()))(model))["layers"]
    assert_close(grads[0]["parameters"], gradients(first))
    assert set(grads[1]["parameters"]) == {"bias"}


def test_only_a_layer_that_changes_nothing_can_be_closed_over():
    net, x = normalised_net(), normal(8, 3)
    layer = TorchModule(net, rngs=nnx.Rngs(0))
    frozen = nnx.view(layer, deterministic=True, use_running_average=True)
    assert_close(jax.jit(lambda x: frozen(x))(x), net.eval()(tensor(x)))
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda x: layer(x, rngs=jax.random.key(0)))(x)


def test_buffers_that_change_in_evaluation_mode_are_kept(backend):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("added", "assigned", "left", "right"):
                self.register_buffer(name, torch.rand(2))

        def forward(self, x):
            self.added[0] += 1
            self.assigned = self.assigned + x
            self.left, self.right = self.right, self.left
            return x

    net = Counter().to(DEVICE).eval()
    layer = TorchModule(net, backend=backend)
    layer(normal(2))
    net(tensor(normal(2)))
    assert_close(buffers(layer), dict(net.named_buffers()))


def test_each_call_takes_a_new_key_from_the_dropout_stream():
    x, call = jnp.ones(64), nnx.jit(lambda layer: layer(x))
    layer = TorchModule(nn.Dropout(0.5), rngs=nnx.Rngs(0, dropout=1))
    first, second = call(layer), call(layer)
    assert set(first.tolist()) == {0, 2} and (first != second).any()
    assert_close(TorchModule(nn.Dropout(0.5), rngs=nnx.Rngs(2, dropout=1))(x), first)
    nnx.reseed(layer, dropout=5)
    reseeded = call(layer)
    nnx.reseed(layer, dropout=5)
    assert_close(call(layer), reseeded)
    layer.eval()
    assert_close(call(layer), x)


def test_rngs_at_the_call_hold_in_any_mode():
    layer = TorchModule(nn.Module().eval(), method=lambda _, x: x + torch.randn_like(x))
    x, rngs = jnp.zeros(8), nnx.Rngs(0)
    with pytest.raises(RuntimeError, match="pass rngs= to the call"):
        layer(x)
    first = nnx.Sequential(layer)(x, rngs=rngs)
    assert (layer(x, rngs=rngs) != first).all()
    assert_close(layer(x, rngs=nnx.Rngs(0).dropout()), first)


def test_only_code_that_draws_needs_its_stream():
    x, rngs = normal(4), nnx.Rngs(params=0)
    assert_close(TorchModule(nn.Tanh(), rngs=rngs)(x, rngs=rngs), jnp.tanh(x))
    with pytest.raises(RuntimeError, match="one named 'noise'"):
        TorchModule(nn.Dropout(), rngs=rngs, rng_collection="noise")(x)


def test_a_data_parallel_layer_has_pytorchs_gradients_without_gathering():
    net, x = normalised_net().eval(), normal(8, 3)
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    arguments = TorchModule(net, data_parallel=True), sharded
    gradient = nnx.jit(nnx.grad(lambda layer, x: layer(x).sum()))
    net(tensor(x)).sum().backward()
    assert_close(nnx.to_pure_dict(gradient(*arguments))["parameters"], gradients(net))
    assert "all-gather" not in gradient.lower(*arguments).compile().as_text()


def test_dropout_and_running_statistics_have_their_own_flags():
    net, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5)).to(DEVICE), normal(8, 3)
    layer = TorchModule(net, rngs=nnx.Rngs(0))
    y = nnx.view(layer, use_running_average=True)(x)
    assert (y == 0).any() and buffers(layer)["0.num_batches_tracked"] == 0
    assert_close(y, (tensor(y) != 0) * 2 * copy.deepcopy(net).eval()(tensor(x)))
    assert_close(nnx.view(layer, deterministic=True)(x), net[0](tensor(x)))
    assert buffers(layer)["0.num_batches_tracked"] == 1


def test_the_wrapped_mode_keeps_its_exceptions_whatever_the_module_does_later():
    net, x = normalised_net(), normal(8, 3)
    net[1].eval()
    layer, expected = TorchModule(net), net(tensor(x))
    net.train()
    with warnings.catch_warnings(action="error"):
        assert_close(nnx.jit(lambda layer: layer(x))(layer), expected)


@pytest.mark.parametrize("training", [True, False])
def test_setting_a_mode_sets_it_in_every_submodule(training):
    net, x = normalised_net().train(training), normal(8, 3)
    net[1].train(not training)
    layer = TorchModule(net)
    layer.train() if training else layer.eval()
    assert_close(layer(x), net.train(training)(tensor(x)))


def test_scan_over_a_stack_matches_the_modules_in_turn():
    nets, x = [normalised_net() for _ in range(3)], normal(8, 3)
    copies, layers = copy.deepcopy(nets), TorchModule.stack(nets)
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    grads = nnx.jit(nnx.grad(lambda layers: (scan(x, layers) ** 2).sum()))(layers)
    nn.Sequential(*copies)(tensor(x)).square().sum().backward()
    assert_close(nnx.to_pure_dict(grads)["parameters"], stacked(map(gradients, copies)), 1e-4, 1e-5)
    assert layers.write_back() == nets
    assert_close([net.state_dict() for net in nets], [net.state_dict() for net in copies])


def test_vmap_over_a_stack_is_an_ensemble_with_a_key_for_each_member():
    nets, x = [nn.Sequential(nn.Linear(3, 16), nn.Dropout()).to(DEVICE) for _ in "ab"], normal(3)
    y = nnx.vmap(lambda layer: layer(x))(TorchModule.stack(nets, rngs=nnx.Rngs(0)))
    assert ((y[0] == 0) != (y[1] == 0)).any()
    assert_close(y, (tensor(y) != 0) * 2 * torch.stack([net[0](tensor(x)) for net in nets]))


def test_making_layers_under_vmap_warns_that_they_are_equal():
    with pytest.warns(UserWarning, match=r"TorchModule\.stack"):
        nnx.vmap(lambda _: TorchModule(nn.Linear(2, 2)))(jnp.arange(2))


def configured(**settings):
    module = nn.Linear(2, 2)
    module.config = types.SimpleNamespace(**settings)
    return module


def with_a_marked_weight(gain):
    module = nn.Linear(2, 2)
    module.weight.gain = gain
    return module


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([nn.Dropout(0.1), nn.Dropout(0.2)], "'p' is 0.1 in module 0 and 0.2 in module 1"),
        ([nn.Tanh(), nn.Sigmoid()], "'type' is"),
        ([configured(gain=1), configured(gain=10)], "'config.gain' is 1 in module 0 and 10 in"),
        ([*map(with_a_marked_weight, (1, 10))], "'weight.gain' is 1 in module 0 and 10 in"),
        ([nn.Linear(2, 2), nn.Linear(2, 2, bias=False)], "'bias' is"),
        ([nn.Linear(2, 2)] * 2, "shares 'weight'"),
        ([], "non-empty sequence"),
    ],
)
def test_a_stack_refuses_modules_that_one_piece_of_code_cannot_stand_for(modules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchModule.stack(modules)


def test_copies_and_abstract_layers_run():
    net, x = normalised_net().eval(), normal(8, 3)
    layer, expected = TorchModule(net), net(tensor(x))
    layer(x)
    abstract = nnx.eval_shape(lambda: TorchModule(normalised_net().eval()))
    nnx.update(abstract, nnx.state(layer))
    pickled = pickle.loads(pickle.dumps(layer))
    for other in (nnx.clone(layer), copy.deepcopy(layer), pickled, abstract):
        assert_close(other(x), expected)


def test_the_example_learns_and_its_body_goes_back_to_pytorch(example):
    script = example("nnx_classifier")
    model, (x, labels) = script.train(), script.make_data(-1, 500)
    features = model.body.write_back().eval()(tensor(x))
    logits = features @ tensor(model.head.kernel[...]) + tensor(model.head.bias[...])
    assert_close(model(x), logits, 1e-4, 1e-4)
    assert (logits.argmax(1) == tensor(labels)).float().mean() > 0.9


def test_the_layer_crosses_flax_s_bridge_to_linen():
    net, x = normalised_net(), normal(8, 3)
    model = nnx.bridge.to_linen(TorchModule, net.eval())
    variables = model.init(jax.random.key(0), x)
    grads = jax.grad(lambda p: model.apply(variables | {"params": p}, x).sum())(variables["params"])
    net(tensor(x)).sum().backward()
    assert_close(grads["parameters"], gradients(net))


def test_a_torch_function_refuses_to_drop_updates_to_a_module():
    norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), normal(4, 3)
    call = make_torch_function(lambda module, x: module(x))
    with pytest.raises(UnsupportedCodeError, match="mean"):
        call(norm, tensor(x))
    norm.eval()
    assert_close(call(norm, tensor(x)), norm(x))


def test_a_meta_module_is_read_sharded_and_scanned(tmp_path):
    (net, blank, options), x = published(tmp_path), normal(8, 4)
    layer = TorchModule(blank, **options)
    assert layer.parameters["0.weight"][...].sharding.spec == jax.P(None, "x")
    assert isinstance(layer.parameters["0.bias"], FrozenParam)
    grads = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(x)).sum()))(layer)
    net(tensor(x)).sin().sum().backward()
    assert_close(nnx.to_pure_dict(grads)["parameters"], stacked(map(gradients, net)), 1e-3, 1e-4)
    assert_close(dict(layer.write_back().state_dict()), dict(net.state_dict()), 1e-4, 1e-5)
    layer.eval()  # No buffer changes now, so a transformation can close over it.
    assert_close(jax.jit(lambda x: layer(x))(x), net.eval()(tensor(x)), 1e-4, 1e-5)


def test_a_meta_module_needs_a_checkpoint_and_a_stack_takes_none(tmp_path):
    net, blank, _ = published(tmp_path)
    with pytest.raises(ValueError, match=r"'0\.0\.weight' is on the meta device"):
        TorchModule(blank)
    with pytest.raises(ValueError, match="cannot fill a stack"):
        TorchModule.stack(net, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match=r"Missing: 4.bias, .* 4.running_var\n") as caught:
        TorchModule(net.append(nn.BatchNorm1d(4)), checkpoint=tmp_path, strict=False)
    assert len(caught) == 1
