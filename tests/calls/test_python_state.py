"""State that the code changes is carried, or harmless, or refused by name."""

import collections
import functools
import random
import sys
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
def test_a_counter_is_refused_and_put_back(kind, is_captured, any_backend):
    helper = kind()
    f = make_primitive((lambda x: helper(x)) if is_captured else helper, backend=any_backend)
    for call in (jax.jit(f), functools.partial(jax.eval_shape, f)):
        with pytest.raises(errors.UnsupportedCodeError, match=r"step'.*has_side_effect"):
            call(jnp.ones(2))
        assert helper.step == 0


@pytest.mark.parametrize("kind", [Scheduler, WithSlots, SchedulerModule])
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_counter_advances_in_direct_calls(kind, backend):
    helper = kind()
    f = make_primitive(helper, backend=backend)
    assert [float(f(jnp.ones(()))) for _ in range(3)] == [0.5, 0.25, 0.125]
    assert helper.step == 3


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


def running_maximum(state, x):
    state.mean = x.max() if state.mean is None else torch.maximum(state.mean, x.max())
    return x / state.mean


def maximum_as_a_number(state, x):
    state.table["calls"] = max(state.table["calls"], x.max().item())
    return x / state.table["calls"]


def first_position(state, x):
    state.mean = x.argmax() if state.mean is None else state.mean
    return x[state.mean]


def from_the_third_call(state, x):
    state.past.append(x)
    return x if len(state.past) < 3 else state.past[-3]


def in_a_window(state, x):
    state.table["time"] = state.table.get("time", 0) + 0.1
    return x * 2 if 0.3 < state.table["time"] < 1 else x


def in_a_late_window(state, x):
    state.table["calls"] += 1
    return x * 2 if 10 <= state.table["calls"] < 100 else x


def from_a_schedule(state, x):
    state.table["calls"] += 1
    return x * ([1] * 50 + [2] * 50)[state.table["calls"]]


def at_a_milestone(state, x):
    state.table["calls"] += 1
    return x * 2 if state.table["calls"] in {30, 60} else x


def beside_a_draw(state, x):
    state.table["calls"] += 1
    return x * state.table["calls"] + random.random()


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
        (running_maximum, "mean"),
        (maximum_as_a_number, "calls"),
        (first_position, "mean"),
        (from_the_third_call, "past"),
        (in_a_window, "time"),
        (in_a_late_window, "calls"),
        (from_a_schedule, "calls"),
        (at_a_milestone, "calls"),
        (beside_a_draw, "calls"),
    ],
)
def test_state_in_any_container_is_refused_and_put_back(step, path):
    state = new_state()
    with pytest.raises(errors.UnsupportedCodeError, match=path):
        jax.jit(make_primitive(lambda x: step(state, x)))(jnp.ones(2))
    assert repr(state) == repr(new_state())


@pytest.mark.parametrize("step", [history, running_mean, in_numpy, from_queue, running_maximum])
def test_a_function_keeps_its_state_in_direct_calls_as_in_pytorch(step):
    state, twin = new_state(), new_state()
    f = make_primitive(lambda x: step(state, x))
    for seed in range(4):
        x = normal(2, seed=seed)
        assert_close(f(x), step(twin, tensor(x)))


@pytest.mark.parametrize("step", [history, running_mean, running_maximum, first_position])
def test_tensors_that_a_module_keeps_as_state_are_refused_in_direct_calls(step):
    module = nn.Module()
    module.state = new_state()
    f = make_primitive(module, method=lambda module, x: step(module.state, x))
    for _ in range(2):
        with pytest.raises(errors.UnsupportedCodeError, match="state"):
            f(jnp.ones(2))
    assert repr(module.state) == repr(new_state())


HELPERS = """
count, first, cache = 0, None, {}

def counted(x):
    global count
    count += 1
    return x * count

def by_the_first(x):
    global first
    first = first or x.max().item()
    return x / first

class Steps:
    count = 0

    @staticmethod
    def counted(x):
        Steps.count += 1
        return x * Steps.count

def cached(x):
    return x * cache.setdefault(x.shape, x.new_full(x.shape, 2))
"""


@pytest.fixture(params=["project/helpers.py", "lib/site-packages/helpers.py"])
def helpers(request, monkeypatch):
    module = types.ModuleType("helpers")
    module.__file__ = request.param
    monkeypatch.setitem(sys.modules, "helpers", module)
    exec(compile(HELPERS, request.param, "exec"), vars(module))
    return module


def test_state_in_an_imported_module_is_within_reach(helpers):
    for function, name in [
        (lambda x: helpers.counted(x), "count"),
        (lambda x: helpers.by_the_first(x), "first"),
        (lambda x: helpers.Steps.counted(x), "Steps.count"),
    ]:
        with pytest.raises(errors.UnsupportedCodeError, match=name):
            jax.jit(make_primitive(function))(jnp.ones(2))
    assert jax.jit(make_primitive(lambda x: helpers.cached(x)))(jnp.ones(1)) == 2
    assert (helpers.count, helpers.first, helpers.Steps.count, helpers.cache) == (0, None, 0, {})


class Configured(nn.Linear):
    kind = None

    def forward(self, x, labels=None):
        if labels is not None and self.kind is None:
            self.kind = "regression"
        return super().forward(x)


@pytest.mark.parametrize("is_own_first", [False, True])
def test_weights_that_one_call_is_given_are_no_state_for_another(is_own_first, any_backend):
    module, x = Configured(3, 2).to(DEVICE), normal(3)
    f, expected = make_primitive(module, backend=any_backend), module(tensor(x))
    doubled = {name: 2 * weight for name, weight in f.params().items()}
    calls = [lambda: f.apply(doubled, x, labels=x) / 2, lambda: f(x), lambda: f(x, labels=x)]
    for call in reversed(calls) if is_own_first else calls:
        assert_close(call(), expected)


def test_a_later_signature_that_would_change_an_earlier_one_is_refused():
    state = types.SimpleNamespace(longest=2)

    def function(x):
        state.longest = max(state.longest, len(x))
        return x / state.longest

    f = jax.jit(make_primitive(function))
    assert f(jnp.ones(2))[0] == 0.5
    with pytest.raises(errors.UnsupportedCodeError, match="longest"):
        f(jnp.ones(8))


def counts_up_to_a_limit(state, x):
    state.table["calls"] += 1
    if state.table["calls"] >= 100_000:
        raise RuntimeError("too many calls")
    return x.sin()


def fills_a_cache(state, x):
    if len(x) not in state.table:
        state.table[len(x)] = torch.arange(len(x), device=x.device)
    return x * state.table[len(x)]


def keeps_its_activation(state, x):
    state.mean = x.sin()
    return state.mean * 2


def logs_now_and_then(state, x):
    state.table["calls"] += 1
    if state.table["calls"] % 1000 == 0:
        print(f"call {state.table['calls']:5d}")
    return x.tanh()


def remembers_a_length(state, x):
    state.table["length"] = len(x)
    return x * torch.arange(state.table["length"], device=x.device)


def counts_and_logs(state, x):
    state.table["calls"] += 1
    state.past.append(x.shape)
    return x.cos()


@pytest.mark.parametrize(
    "step",
    [
        fills_a_cache,
        keeps_its_activation,
        counts_and_logs,
        counts_up_to_a_limit,
        logs_now_and_then,
        remembers_a_length,
    ],
)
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


class Observing(Frequencies):
    def forward(self, x):
        return x / self.scale.copy_(torch.maximum(self.scale, x.max()))


@pytest.mark.parametrize("kind", [Accumulating, Observing])
def test_a_buffer_that_accumulates_in_evaluation_mode_is_state(kind, any_backend, jit):
    module = kind().to(DEVICE).eval()
    f = make_primitive(module, backend=any_backend)
    with pytest.raises(errors.BufferUpdateError, match=r"'scale'.*apply_stateful"):
        jit(f)(jnp.ones(1))
    assert jit(f.apply_stateful)({}, f.buffers(), jnp.full(1, 2.0))[1] == {"scale": 2}
    assert module.scale == 1


def test_an_attribute_beside_a_buffer_is_refused(any_backend):
    f = make_primitive(Growing().to(DEVICE), backend=any_backend)
    with pytest.raises(errors.UnsupportedCodeError, match="longest"):
        jax.jit(f.apply_stateful)({}, f.buffers(), jnp.ones(4))


@pytest.mark.parametrize("kind", [SetAfresh, Overwritten])
def test_a_buffer_that_each_call_sets_afresh_needs_no_state(kind, any_backend, jit):
    module = kind().to(DEVICE).eval()
    f = jit(make_primitive(module, backend=any_backend))
    assert [float(f(jnp.ones(n))[0]) for n in (4, 2, 4)] == [2, 3, 2]
    assert jax.grad(lambda x: f(x).sum())(jnp.ones(1)) == 3
    assert module.scale == 1


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("draw", [np.random.rand, random.random], ids=["numpy", "python"])
def test_a_key_controls_the_global_generators(draw, backend, jit):
    f = jit(make_primitive(lambda x: x + draw(), backend=backend))
    before = random.getstate(), np.random.get_state()[1:3]
    first, again, other = (float(f(0.0, rng=jax.random.key(seed))) for seed in (0, 0, 1))
    assert first == again != other
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)


OUTSIDE_DRAWS = {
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
