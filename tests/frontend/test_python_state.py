"""State that the code changes is carried, or harmless, or refused by name."""

import collections
import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


class Scheduler:
    def __init__(self):
        self.step = 0

    def __call__(self, x):
        self.step += 1
        return x * 0.5**self.step


class WithSlots:
    __slots__ = ("step",)
    __init__, __call__ = Scheduler.__init__, Scheduler.__call__


class SchedulerModule(nn.Module):
    step = 0
    forward = Scheduler.__call__


@pytest.mark.parametrize("kind", [Scheduler, WithSlots, SchedulerModule])
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_counter_is_refused_and_put_back(kind, is_captured, any_backend, jit):
    helper = kind()
    f = make_primitive((lambda x: helper(x)) if is_captured else helper, backend=any_backend)
    for call in (jit(f), functools.partial(jax.eval_shape, f)):
        with pytest.raises(errors.UnsupportedCodeError, match=r"step'.*has_side_effect"):
            call(jnp.ones(2))
        assert helper.step == 0


def test_a_counter_advances_with_has_side_effect():
    helper = Scheduler()
    f = make_primitive(lambda x: helper(x), has_side_effect=True, out_shapes=lambda x: x)
    assert [float(f(jnp.ones(()))) for _ in range(3)] == [0.5, 0.25, 0.125]


def history(state, x):
    state.past.append(x)
    return sum(state.past)


def running_mean(state, x):
    state.mean = x if state.mean is None else 0.9 * state.mean + 0.1 * x
    return x - state.mean


def warm_up(state, x):
    state.table["calls"] += 1
    return x * 2 if state.table["calls"] > 100 else x


def every_tenth(state, x):
    state.table["calls"] += 1
    return x * 0 if state.table["calls"] % 10 == 0 else x


def in_numpy(state, x):
    state.array[0] += 1
    return x * float(state.array[0])


def from_queue(state, x):
    return x * state.queue.popleft()


def after_a_branch(state, x):
    state.table["calls"] += 1
    return x * state.table["calls"] if x.sum() > 0 else x


def new_state():
    return types.SimpleNamespace(
        past=[], mean=None, table={"calls": 0}, array=np.zeros(1), queue=collections.deque(range(9))
    )


@pytest.mark.parametrize(
    ("step", "path"),
    [
        (history, "past"),
        (running_mean, "mean"),
        (warm_up, "calls"),
        (every_tenth, "calls"),
        (in_numpy, "array"),
        (from_queue, "queue"),
        (after_a_branch, "calls"),
    ],
)
def test_state_in_any_container_is_refused_and_put_back(step, path):
    state = new_state()
    with pytest.raises(errors.UnsupportedCodeError, match=path):
        make_primitive(lambda x: step(state, x))(jnp.ones(2))
    assert repr(state) == repr(new_state())


def fills_a_cache(state, x):
    if len(x) not in state.table:
        state.table[len(x)] = torch.arange(len(x), device=x.device)
    return x * state.table[len(x)]


def keeps_its_activation(state, x):
    state.mean = x.sin()
    return state.mean * 2


def counts_and_logs(state, x):
    state.table["calls"] += 1
    state.past.append(x.shape)
    return x.cos()


@pytest.mark.parametrize("step", [fills_a_cache, keeps_its_activation, counts_and_logs])
def test_state_that_changes_no_result_is_accepted(step, any_backend, jit):
    state = new_state()
    f = make_primitive(lambda x: step(state, x), backend=any_backend)
    jax.eval_shape(f, normal(3))
    assert repr(state) == repr(new_state())
    for x in (normal(3), normal(4), normal(3, seed=1)):
        leaf = tensor(x, requires_grad=True)
        y = step(new_state(), leaf).sum()
        found = jit(jax.value_and_grad(lambda x: f(x).sum()))(x)
        assert_close(found, (y, *torch.autograd.grad(y, leaf)))


class Frequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.longest = 2
        self.register_buffer("scale", torch.ones(1))


class Growing(Frequencies):
    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.scale = len(x), self.scale / len(x)
        return x * self.scale


class SetAfresh(Frequencies):
    def forward(self, x):
        self.register_buffer("scale", torch.full_like(self.scale, 2.0 if len(x) > 2 else 3.0))
        return x * self.scale


class Overwritten(Frequencies):
    def forward(self, x):
        self.scale.fill_(2.0 if len(x) > 2 else 3.0)
        return x * self.scale


class Accumulating(Frequencies):
    def forward(self, x):
        return x * self.scale.add_(1)


def test_a_buffer_that_accumulates_in_evaluation_mode_is_state(any_backend, jit):
    module = Accumulating().to(DEVICE).eval()
    f = make_primitive(module, backend=any_backend)
    with pytest.raises(errors.BufferUpdateError, match=r"'scale'.*apply_stateful"):
        jit(f)(jnp.ones(1))
    assert jit(f.apply_stateful)({}, f.buffers(), jnp.ones(1)) == (2, {"scale": 2})
    assert module.scale == 1


def test_an_attribute_beside_a_buffer_is_refused(any_backend, jit):
    f = make_primitive(Growing().to(DEVICE), backend=any_backend)
    with pytest.raises(errors.UnsupportedCodeError, match="longest"):
        jit(f.apply_stateful)({}, f.buffers(), jnp.ones(4))


@pytest.mark.parametrize("kind", [SetAfresh, Overwritten])
def test_a_buffer_that_each_call_sets_afresh_needs_no_state(kind, any_backend, jit):
    module = kind().to(DEVICE).eval()
    f = jit(make_primitive(module, backend=any_backend))
    assert [float(f(jnp.ones(n))[0]) for n in (4, 2, 4)] == [2, 3, 2]
    assert jax.grad(lambda x: f(x).sum())(jnp.ones(1)) == 3
    assert module.scale == 1


class Switched(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, device=DEVICE)
        self.enabled, self.active = True, ["a"]
        self.settings = types.SimpleNamespace(scales={"a": 2.0, "b": 3.0})

    def forward(self, x):
        scale = sum(self.settings.scales[name] for name in self.active)
        return super().forward(x) * scale if self.enabled else x


CHANGES = {
    "attribute": lambda layer: setattr(layer, "enabled", False),
    "list": lambda layer: layer.active.append("b"),
    "helper": lambda layer: layer.settings.scales.update(a=5.0),
    "hook": lambda layer: layer.register_forward_hook(lambda layer, args, y: y + 1),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda layer, args: -args[0]),
    "method": lambda layer: setattr(layer, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_direct_call_sees_a_change_to_the_module(change, is_captured, any_backend):
    model, x = nn.Sequential(Switched()), normal(2)
    f = make_primitive((lambda x: model(x)) if is_captured else model, backend=any_backend)
    before = f(x).block_until_ready()
    change(model[0])
    leaf = tensor(x, requires_grad=True)
    y = model(leaf)
    assert not np.allclose(before, y.detach().cpu())
    assert_close(f(x), y)
    assert_close(jax.grad(lambda x: f(x).sum())(x), torch.autograd.grad(y.sum(), leaf)[0])


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(2, 2, device=DEVICE)
        self.cache = None
        self.register_load_state_dict_post_hook(lambda self, _: setattr(self, "cache", None))

    def forward(self, x):
        if self.cache is None:
            self.cache = self.weight.detach().inverse()
        return x @ self.cache


def test_load_runs_the_hooks_that_clear_a_cache(any_backend):
    module, x = Caching(), normal(2)
    module(tensor(x))
    f = make_primitive(module, backend=any_backend)
    f(x)
    f.load({"weight": 2 * jnp.eye(2)})
    assert_close((f(x), module(tensor(x))), (x / 2, x / 2))


OUTSIDE_DRAWS = {
    "numpy": lambda: np.random.rand(),
    "python": lambda: random.random(),
    "own numpy": functools.partial(lambda rng: rng.random(), np.random.default_rng(0)),
    "own python": functools.partial(lambda rng: rng.random(), random.Random(0)),
}


@pytest.mark.parametrize("draw", OUTSIDE_DRAWS.values(), ids=OUTSIDE_DRAWS)
def test_a_key_is_refused_where_it_cannot_control_the_draws(draw, backend, jit):
    f = make_primitive(lambda x: x + draw(), backend="auto" if backend == "graph" else backend)
    with pytest.raises(errors.UnsupportedCodeError, match="no key controls"):
        jit(f)(jnp.ones(3), rng=jax.random.key(0))


def test_a_call_follows_the_default_dtype(any_backend, x64):
    f, x = make_primitive(lambda x: x + torch.tensor(1e-9), backend=any_backend), jnp.float32(1)
    assert f(x) == 1
    torch.set_default_dtype(torch.float64)
    try:
        assert float(f(x)) == 1 + 1e-9
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_branch_on_requires_grad_has_no_derivative(any_backend, jit):
    f = make_primitive(lambda x: x * 2 if x.requires_grad else x * 3, backend=any_backend)
    with pytest.raises(errors.DerivativeError, match="requires_grad"):
        jit(jax.value_and_grad(f))(1.0)
    assert f(jnp.float32(1)) == 3
