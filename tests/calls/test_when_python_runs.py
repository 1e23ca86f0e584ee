"""The Python runs at once in a direct call, and afresh whenever JAX traces a caller."""

import argparse
import dataclasses
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from jaxtorch_prim.modules.private_copy import COPIED_BYTES
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor

X = np.float32([1, 2, 3])


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_direct_call_runs_the_python_once_and_compiles_nothing(backend, compilations):
    module, seen = nn.Linear(3, 2, device=DEVICE), []
    module.register_forward_hook(lambda _, args, y: seen.append((type(y), len(y))))
    f, batches = make_primitive(module, backend=backend), [normal(n, 3) for n in range(1, 5)]
    params = f.params()
    compilations.clear()
    results = [(f(x), f.apply(params, x)) for x in batches]
    assert not compilations
    assert seen == [(torch.Tensor, n) for n in (1, 1, 2, 2, 3, 3, 4, 4)]
    assert_close(results, [(module(tensor(x)),) * 2 for x in batches])


def test_a_direct_result_may_take_any_shape_and_structure():
    f = make_primitive(lambda x: {"kept": x[x > 0]} if x.sum() > 0 else x)
    assert_close(
        [f(jnp.array(x)) for x in ([1.0, 2.0], [3.0, -1.0], [-3.0, 1.0])],
        [{"kept": X[:2]}, {"kept": X[2:]}, np.float32([-3, 1])],
    )


def test_a_direct_result_is_placed_as_a_jitted_one_and_can_be_donated():
    f = make_primitive(torch.sin)
    for x in X, jnp.array(X), jax.device_put(X, jax.devices()[-1]):
        found, expected = f(x), jax.jit(jnp.sin)(x)
        assert (found.committed, found.devices()) == (expected.committed, expected.devices())
        assert_close(jax.jit(jnp.negative, donate_argnums=0)(found), -expected)
        assert found.is_deleted()


WRITES = {
    "operator": lambda weight: weight.detach().add_(1),
    "data": lambda weight: weight.data.add_(1),
    "numpy": lambda weight: weight.detach().numpy().fill(7),
}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="NumPy shares only the host's memory")
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("write", WRITES)
def test_a_direct_call_never_writes_to_a_large_weight(write, calls_before, is_given):
    def run(module, x):
        if x.sum() < 0:
            WRITES[write](module.weight)
        return module.weight[0, :3] * x

    module = nn.Linear(COPIED_BYTES, 1, bias=False)
    f, before = make_primitive(module, method=run), module.weight.detach().clone()
    params = f.params() if is_given else {}
    for _ in range(calls_before):
        f.apply(params, X)
    with pytest.raises(errors.UnsupportedCodeError, match="writes to the parameter 'weight'"):
        f.apply(params, -X)
    for weight in module.weight, *params.values():
        assert_close(weight, before, 0, 0)
    assert_close(f.apply(params, X), before[0, :3] * tensor(X))


def test_a_direct_call_may_read_a_large_weight_through_numpy():
    module = nn.Linear(COPIED_BYTES, 1, bias=False, device=DEVICE)
    f = make_primitive(module, method=lambda m, x: x * float(m.weight.numpy(force=True)[0, 0]))
    for params in {}, f.params():
        for _ in range(3):
            assert_close(f.apply(params, X), module.weight[0, 0] * tensor(X))


def test_a_draw_that_reaches_no_result_needs_no_key_at_that_shape_alone():
    def code(x):
        noise = torch.rand_like(x)
        return x + noise if len(x) > 3 else x

    f, state = make_primitive(code), torch.get_rng_state()
    assert_close(f(X), X)
    with pytest.raises(errors.MissingKeyError):
        f(jnp.ones(4))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_key_gives_the_same_numbers_directly_and_under_jit():
    f, key = make_primitive(nn.Dropout()), jax.random.key(3)
    expected = jax.jit(f)(jnp.ones(64), rng=key)
    assert_close([f(jnp.ones(64), rng=key) for _ in range(3)], [expected] * 3, 0, 0)


def test_each_trace_records_the_python_and_an_equal_graph_compiles_nothing(compilations):
    runs, note = lasting_log()
    f, x = make_primitive(lambda x: note(None) or x.sin().sum()), jnp.array(X)
    jax.grad(f)(x)
    runs.clear(), compilations.clear()
    found = [jax.grad(f)(x) for _ in range(3)]
    assert (len(runs), compilations) == (3, [])
    assert_close(found, [np.cos(X)] * 3)


def test_a_first_gradient_of_code_with_a_counter_and_a_branch_runs_it_six_times():
    runs, note = lasting_log()

    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            note(None)
            self.calls += 1
            return super().forward(x.nan_to_num() if x.isnan().any() else x).sum()

    module = Counting(3, 1, device=DEVICE)
    assert_close(jax.jit(jax.grad(make_primitive(module)))(X), module.weight[0])
    assert len(runs) == 6


def test_a_new_trace_sees_state_that_no_walk_can(any_backend):
    scales = itertools.chain([2.0], itertools.repeat(3.0))
    f = make_primitive(lambda x: x * next(scales), backend="graph")
    assert_close([jax.jit(lambda x: f(x))(X) for _ in range(2)], [2 * X, 3 * X])


CALLERS = {
    "direct": lambda f: f,
    "new jit": lambda f: jax.jit(lambda *args: f(*args)),
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[0],
}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_closure_that_is_bound_to_new_data(caller, any_backend):
    f = make_primitive(lambda x: x - observed, backend=any_backend)
    for seed in range(3):
        observed = tensor(normal(3, seed=seed))
        assert_close(CALLERS[caller](f)(X), tensor(X) - observed)


def test_a_change_inside_an_argument(any_backend):
    @dataclasses.dataclass
    class Batch:
        x: object
        options: argparse.Namespace

    batch = Batch(jnp.array(X), argparse.Namespace(scale=1))
    f = make_primitive(lambda batch: batch.x * batch.options.scale, backend=any_backend)
    for batch.options.scale in 1, 2, 3:
        assert_close(f(batch), X * batch.options.scale)


@pytest.mark.parametrize("caller", CALLERS)
def test_a_tensor_that_is_read_as_numbers_and_then_replaced(caller, any_backend):
    class Stepping(nn.Module):
        def forward(self, x):
            for step in self.steps.tolist():
                x = x * step
            return x

    module = Stepping()
    f = make_primitive(module, backend=any_backend)
    for steps in [2.0], [3.0, 4.0]:
        module.steps = torch.tensor(steps, device=DEVICE)
        assert_close(CALLERS[caller](f)(X), X * np.prod(steps))


@pytest.mark.parametrize("caller", CALLERS)
def test_an_attribute_of_one_of_torchs_layers(caller, any_backend):
    module = nn.LeakyReLU()
    f = make_primitive(module, backend=any_backend)
    for module.negative_slope in 0.5, 0.25:
        assert_close(CALLERS[caller](f)(-X), -X * module.negative_slope)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, u):
        return -ctx.strength * u, None


def test_a_change_that_only_a_derivative_shows(any_backend, jit):
    def run(module, x):
        return (Reversal.apply(x.detach() if module.stops else x, module.strength) + x).sum()

    module = nn.Module()
    f = make_primitive(module, method=run, backend=any_backend)
    for module.strength, module.stops, slope in (2, False, -1), (5, False, -4), (5, True, 1):
        assert_close(jit(jax.grad(lambda x: f(x)))(X), np.full(3, slope))


def test_a_gradient_hook_that_is_added_later(any_backend):
    module = nn.Linear(3, 1, bias=False, device=DEVICE)
    f = make_primitive(module, backend=any_backend)
    gradient = jax.grad(lambda params: f.apply(params, X).sum())
    for count in range(3):
        assert_close(gradient(f.params())["weight"][0], X * 2**count)
        module.weight.register_hook(lambda g: 2 * g)


class Checked(nn.Module):
    beta = 1.0

    def __init__(self):
        super().__init__()
        self.beta = 2.0

    def forward(self, x):
        return (x.nan_to_num() if x.isnan().any() else x).square() * self.beta


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("x", [X, np.float32([1, np.nan, 3])], ids=["usual", "rare"])
def test_a_compiled_caller_and_a_pullback_keep_the_attribute_that_they_saw(x, backend):
    module, gate = Checked(), threading.Event()
    f = make_primitive(module, backend=backend, example_args=(X,))
    slow = jax.jit(lambda x: f(jax.pure_callback(lambda x: gate.wait(1) * 0 + x, x, x)))
    compiled = jax.jit(f).lower(x).compile()
    queued, (_, pullback) = slow(x), jax.vjp(f, x)
    module.beta = 5.0
    gate.set()
    clean = np.nan_to_num(x)
    assert_close(
        (queued, compiled(x), pullback(jnp.ones(3))[0]), (2 * clean**2,) * 2 + (4 * clean,)
    )
    assert_close(f(x), 5 * clean**2)


SCRIPT = """
gain, settings = 2.0, {"shift": 1.0}

def helper(x):
    return x * gain

def masked(x):
    return helper(x.new_tensor(x.sum().item())) + settings["shift"]
"""


def test_eager_code_in_a_compiled_caller_keeps_its_globals():
    script = {"__name__": "script"}
    exec(SCRIPT, script)
    f = make_primitive(script["masked"])
    compiled = jax.jit(f).lower(X).compile()
    script["gain"], script["settings"]["shift"] = 3.0, 0.0
    assert (compiled(X), f(X)) == (13, 18)


def test_eager_code_in_a_compiled_caller_names_a_class_attribute_that_has_changed():
    class Settings:
        gain = 2.0

    f = make_primitive(lambda x: x.new_tensor(x.sum().item()) * Settings.gain)
    compiled = jax.jit(f)
    assert compiled(X) == 12
    Settings.gain = 3.0
    with pytest.raises(AT_ANY_TIME, match=r"'Settings.gain' has changed"):
        compiled(X).block_until_ready()
    assert jax.jit(lambda x: f(x))(X) == 18


def test_a_compiled_caller_on_xla_never_uses_old_weights():
    module = nn.Linear(3, 1, bias=False, device=DEVICE)
    f = make_primitive(module, backend="xla")
    compiled = jax.jit(f)
    compiled(X).block_until_ready()
    f.load({"weight": jnp.ones((1, 3))})
    assert compiled(X) == 6
