import copy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, lasting_log, normal, tensor


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 3.0]), persistent=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens) * self.scale).logsumexp(-1).sum()


@pytest.fixture
def linear():
    return nn.Linear(3, 2).to(DEVICE)


def test_tied_weight_is_one_leaf_with_both_gradients(backend, jit):
    module, tokens = Tied().to(DEVICE), jnp.array([1, 4, 1])
    f = make_primitive(module, backend=backend)
    module(tensor(tokens)).backward()
    expected = {"embed.weight": module.embed.weight.grad}
    assert_close(jit(jax.grad(f.apply))(f.params(), tokens), expected)
    assert_close(f.buffers(), {"scale": module.scale})


def test_params_are_uncommitted_copies_that_can_be_donated(backend):
    module, tokens = Tied().to(DEVICE), jnp.array([1, 4, 1])
    f, before = make_primitive(module, backend=backend), copy.deepcopy(module)
    params = f.params()
    assert not params["embed.weight"].committed
    jax.block_until_ready(jax.jit(jax.grad(f.apply), donate_argnums=0)(params, tokens))
    assert params["embed.weight"].is_deleted()
    params = f.params()
    assert_close(module.state_dict(), before.state_dict(), 0, 0)
    nn.init.zeros_(module.embed.weight)
    assert_close(params["embed.weight"], before.embed.weight, 0, 0)


def test_name_left_out_keeps_the_module_s_value(linear, backend, jit):
    f, x, bias = make_primitive(linear, backend=backend), normal(3), normal(2)
    assert_close(jit(f.apply)({"bias": bias}, x), linear.weight @ tensor(x) + tensor(bias))
    assert_close(jit(f.apply)({}, x), linear(tensor(x)))


def test_frozen_parameter_that_is_passed_in_has_a_gradient(linear, backend):
    f, x = make_primitive(linear.requires_grad_(False), backend=backend), normal(3)
    grads = jax.grad(lambda p: f.apply(p, x).sum())(f.params())
    assert_close(grads, {"weight": jnp.stack([x, x]), "bias": np.ones(2)})


@pytest.mark.parametrize("member", ["apply", "load"])
@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"wieght": np.ones((2, 3))}, ValueError, "Did you mean 'weight'"),
        ({"bias": np.ones(1)}, ValueError, r"shape \(1,\).*\(2,\)"),
        ({"bias": np.ones(2, np.int32)}, TypeError, "dtype int32"),
        ({"bias": {"nested": np.ones(2)}}, TypeError, "not an array"),
        (np.ones(3), TypeError, r"f\.params\(\)"),
    ],
)
def test_bad_parameters_are_named(params, error, message, member, linear):
    f = make_primitive(linear)
    with pytest.raises(error, match=message):
        f.load(params) if member == "load" else f.apply(params, normal(3))


@pytest.mark.parametrize("member", ["params", "buffers", "train", "eval"])
def test_plain_function_has_no_module_members(member):
    with pytest.raises(TypeError, match="plain function"):
        getattr(make_primitive(torch.sin), member)()


def test_lazy_module_must_be_initialised_first():
    f = make_primitive(nn.LazyLinear(2, device=DEVICE))
    for use in (f.params, lambda: f(normal(3))):
        with pytest.raises(ValueError, match="no values yet"):
            use()


def test_load_waits_for_pending_calls_and_writes_all_or_nothing(backend):
    module, x = nn.BatchNorm1d(3).eval().to(DEVICE), normal(4, 3)
    f, expected = make_primitive(module, backend=backend), module(tensor(x))
    pending = [f(x) for _ in range(10)]
    f.load({"bias": jnp.ones(3)}, {"running_mean": np.full(3, 2.0)})
    assert_close(pending, [expected] * 10)
    with pytest.raises(ValueError, match="no buffer named"):
        f.load({"bias": jnp.zeros(3)}, {"unknown": jnp.zeros(3)})
    assert_close((module.bias, module.running_mean), (np.ones(3), np.full(3, 2)))
    assert_close(f(x), module(tensor(x)))


CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(nn.Linear(3, 2).state_dict()),
    "new_parameter": lambda m: setattr(m, "weight", nn.Parameter(2 * m.weight)),
    "new_data": lambda m: setattr(m.weight, "data", 2 * m.weight.data),
}


@pytest.mark.parametrize("change", CHANGES)
def test_direct_call_sees_new_weights_and_older_callers_never_mix_them(change, linear, backend):
    f, x = make_primitive(linear, backend=backend), normal(3)
    compiled, (_, pullback) = jax.jit(f), jax.vjp(f, x)
    jax.block_until_ready((compiled(x), jax.vjp(f, x)[0]))
    CHANGES[change](linear)
    assert_close(f(x), linear(tensor(x)))
    for stale in (lambda: compiled(x), lambda: pullback(jnp.ones(2))):
        with pytest.raises(Exception, match=r"f\.apply"):
            jax.block_until_ready(stale())


def test_direct_call_sees_a_replaced_layer(backend):
    module, x = nn.Sequential(nn.Linear(3, 2)).to(DEVICE), normal(3)
    f = make_primitive(module, backend=backend)
    f(x).block_until_ready()
    module[0] = nn.Linear(3, 4).to(DEVICE)
    assert_close(f(x), module(tensor(x)))


def test_direct_call_sees_a_new_bias_and_a_replaced_tensor_attribute(backend):
    module, x = nn.Linear(3, 3, bias=False, device=DEVICE), normal(3)
    module.gain = torch.ones(3, device=DEVICE)
    f = make_primitive(module, method=lambda m, x: m.gain * m(x), backend=backend)
    for name, value in (("gain", 2 * module.gain), ("bias", nn.Parameter(module.gain.clone()))):
        f(x).block_until_ready()
        setattr(module, name, value)
        assert_close(f(x), module.gain * module(tensor(x)))


def test_direct_call_sees_a_write_through_data(linear, backend):
    f, x = (
        make_primitive(linear, method=lambda m, x: x @ (2 * m.weight).T, backend=backend),
        normal(3),
    )
    f(x).block_until_ready()
    linear.weight.data.mul_(3)
    assert_close(f(x), tensor(x) @ (2 * linear.weight).T)


def test_weight_overwritten_right_after_dispatch(linear, backend):
    f, x = make_primitive(linear, backend=backend), normal(200, 3)
    slow = jax.jit(lambda x: x + 0 * jnp.linalg.matrix_power(jnp.eye(200) + x[0, 0] * 0, 64)[:, :3])
    for _ in range(5):
        expected = linear(tensor(x))
        try:
            queued = f(slow(x))
            nn.init.normal_(linear.weight)
            found = np.asarray(queued)
        except Exception as error:
            # A direct call has ended by then. A compiled one races with the write, and may lose.
            assert backend == "graph" and "f.apply" in str(error)
        else:
            assert_close(found, expected)


class Indirect(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.layer = nn.Linear(3, 2, device=DEVICE)
        self.fn = reach(self)

    def forward(self, x):
        return self.fn(x)


def through_helper(module):
    helper = types.SimpleNamespace(layer=module.layer)
    return lambda x: helper.layer(x)


def through_view(module):
    transposed = module.layer.weight.T
    return lambda x: x @ transposed + module.layer.bias


@pytest.mark.parametrize(
    "reach",
    [
        lambda m: lambda x: m.layer(x),
        lambda m: m.layer.forward,
        lambda m: lambda x, layer=m.layer: layer(x),
        through_helper,
    ],
)
def test_a_stored_closure_gets_the_given_parameters(reach, backend, jit):
    module, x = Indirect(reach), normal(3)
    f, expected = make_primitive(module, backend=backend), module(tensor(x))
    params = {"layer.weight": normal(2, 3), "layer.bias": normal(2)}
    assert_close(jit(f.apply)(params, x), params["layer.weight"] @ x + params["layer.bias"])
    assert_close((f(x), module(tensor(x))), (expected, expected))


def test_a_stored_view_of_a_given_parameter_is_refused(backend, jit):
    module, x = Indirect(through_view), normal(3)
    f = make_primitive(module, backend=backend)
    with pytest.raises(Exception, match="would ignore the value that was passed"):
        jit(f.apply)(f.params(), x).block_until_ready()
    assert_close(f(x), module(tensor(x)))


class Caching(nn.Linear):
    doubled = None

    def forward(self, x):
        if self.doubled is None:
            self.doubled = 2 * self.weight
        return self.doubled @ x


def test_what_the_code_stores_on_the_module_does_not_outlive_the_call(backend):
    module, x = Caching(3, 2, device=DEVICE), normal(3)
    f = make_primitive(module, backend=backend)
    for weight in (normal(2, 3), normal(2, 3, seed=1)):
        assert_close(f.apply({"weight": weight}, x), 2 * weight @ x)
    assert module.doubled is None


def test_tensor_computed_earlier_from_a_replaced_parameter_is_refused(backend):
    module, x = Caching(3, 2, device=DEVICE), normal(3)
    f, expected = make_primitive(module, backend=backend), module(tensor(x))
    with pytest.raises(Exception, match="'weight'"):
        f.apply({"weight": normal(2, 3)}, x).block_until_ready()
    assert_close(f(x), expected)


class Coder(nn.Linear):
    def encode(self, x, scale=1):
        return scale * self(x).sum()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m, **options: make_primitive(m, method="encode", **options),
        lambda m, **options: make_primitive(m, method=Coder.encode, **options),
        lambda m, **options: make_primitive(m, method=m.encode, **options),
        lambda m, **options: make_primitive(m.encode, **options),
    ],
)
def test_methods_other_than_forward(wrap, backend):
    f, x = wrap(Coder(3, 2, device=DEVICE), backend=backend), normal(3)
    assert f.primitive.name == "torch_Coder.encode"
    grads = jax.grad(f.apply)(f.params(), x, scale=3)
    assert_close(grads, {"weight": 3 * jnp.stack([x, x]), "bias": np.full(2, 3)})


def test_repeated_calls_match_weights_of_one_shape_by_name_in_any_order():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(DEVICE)
    f, x = make_primitive(module), normal(3, 3)
    params, buffers = f.params(), f.buffers()
    expected = module(tensor(x)), dict(module.named_buffers())
    for step in (1, -1, 1, -1):
        given = [dict([*weights.items()][::step]) for weights in (params, buffers)]
        assert_close(f.apply_stateful(*given, x), expected)
        assert_close(f.apply_stateful(*given, input=x), expected)


def test_the_order_of_the_names_makes_no_new_program():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(DEVICE)
    runs, note = lasting_log()
    module.register_forward_hook(lambda *_: note(None))
    f, x = make_primitive(module, backend="graph"), normal(4, 3)
    direct = f.apply_stateful(f.params(), f.buffers(), x)
    backwards = [dict(reversed(weights.items())) for weights in (f.params(), f.buffers())]
    assert_close(f.apply_stateful(*backwards, x), direct)
    assert len(runs) == 1
    assert_close(jax.jit(f.apply_stateful)(f.params(), f.buffers(), x), direct)
    assert_close(direct[0], module(tensor(x)))
    assert_close(direct[1], dict(module.named_buffers()))


class Flattening(nn.Sequential):
    def forward(self, x):
        """Works only on a channels-last result."""
        return super().forward(x).movedim(1, -1).view(-1, 8)


CHANNELS_LAST = {
    "3x3": lambda: nn.Conv2d(8, 8, 3),
    "1x1": lambda: nn.Conv2d(8, 8, 1),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, groups=8),
    "large": lambda: nn.Sequential(nn.Conv2d(8, 4096, 3), nn.Conv2d(4096, 8, 1)),
    "volumes": lambda: nn.Conv3d(8, 8, 2),
}


@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_passed_weights_take_the_module_s_memory_format(backend, name):
    is_flat = name != "volumes"
    layout = torch.channels_last if is_flat else torch.channels_last_3d
    module = Flattening(CHANNELS_LAST[name]()).to(DEVICE, memory_format=layout)
    f, x = make_primitive(module, backend=backend), normal(2, 8, *[5] * (2 if is_flat else 3))
    # Several times, since later eager calls use a copy of the module again.
    for _ in range(4):
        with torch.no_grad():
            for weight in module.parameters():
                weight.mul_(0.9)
        params = {n: jnp.asarray(w.numpy(force=True).copy()) for n, w in module.named_parameters()}
        result, pull = jax.vjp(lambda params: f.apply(params, x), params)
        expected = module(tensor(x))
        gradients = torch.autograd.grad(expected, [*module.parameters()], tensor(result))
        assert_close(result, expected)
        assert_close(pull(result)[0], dict(zip(params, gradients, strict=True)), 1e-4, 1e-5)
    stacked = jax.tree.map(lambda w: jnp.stack([-w, w]), params)
    assert_close(jax.vmap(f.apply, (0, None))(stacked, x)[1], expected, 1e-4, 1e-5)


def test_frozen_parameters_are_left_out_of_the_trainable_ones(backend, jit):
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).to(DEVICE), normal(3)
    module[0].requires_grad_(False)
    f = make_primitive(module, backend=backend)
    module(tensor(x)).backward()
    gradients = jit(jax.grad(lambda params: f.apply(params, x)[0]))(f.params(trainable=True))
    assert_close(gradients, {"1.weight": module[1].weight.grad, "1.bias": module[1].bias.grad})


def test_a_compiled_step_goes_on_after_the_trained_weights_are_loaded(backend):
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).to(DEVICE), normal(3)
    module[0].requires_grad_(False)
    f = make_primitive(module, backend=backend)
    step, trained = jax.jit(f.apply), jax.tree.map(jnp.sin, f.params(trainable=True))
    step(trained, x)
    f.load(trained)
    assert_close(step(trained, x), module(tensor(x)))


@pytest.mark.parametrize("tie", [lambda w: w.t(), lambda w: w.data], ids=["transposed", "data"])
def test_parameters_that_share_memory_never_train_apart(tie, any_backend, jit):
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(DEVICE), normal(3)
    module[1].weight = nn.Parameter(tie(module[0].weight))
    f = make_primitive(module, backend=any_backend)
    assert_close(jit(f.apply)(f.params(), x), module(tensor(x)))
    with pytest.raises(Exception, match=r"parameters '\d.weight' and '\d.weight' share memory"):
        jax.block_until_ready(jit(jax.grad(lambda params: f.apply(params, x).sum()))(f.params()))
