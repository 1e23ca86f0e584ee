"""What direct calls keep and drop, and what they notice between one call and the next."""

import copy
import dataclasses
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

from jaxtorch_prim import errors, make_primitive
from jaxtorch_prim.modules import snapshot
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

X = np.float32([1, 2, 3])


class CachesAnInteger(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.calls = nn.Parameter(torch.ones(3, device=DEVICE)), 0

    def forward(self, x):
        self.calls += 1
        if not hasattr(self, "rank"):
            self.rank = int((self.w > 0).sum())
        return x * self.rank


def test_a_cached_integer_ends_with_its_call_and_a_counter_does_not():
    module = CachesAnInteger()
    f = make_primitive(module)
    assert_close(f(X), 3 * X)
    assert_close(f.apply({"w": jnp.float32([1, -1, 1])}, X), 2 * X)
    assert_close(f.apply({"w": -jnp.ones(3)}, X), 0 * X)
    assert module.calls == 3
    assert_close(module(tensor(X)), 3 * X)


def test_a_cache_whose_length_and_table_live_apart_stays_whole():
    class Positions(nn.Module):
        table = torch.zeros(3, device=DEVICE)

        def __init__(self):
            super().__init__()
            self.length = 0

        def forward(self, x):
            if len(x) != self.length:
                self.length = len(x)
                Positions.table = torch.arange(len(x), device=x.device)
            return x + Positions.table

    module = Positions()
    f = make_primitive(module)
    assert_close([f(X), f(X), module(tensor(X))], [X + np.arange(3)] * 3)


def test_a_setting_that_one_call_leaves_for_another_is_refused():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = 1.0

        def forward(self, x, temperature=None):
            if temperature is not None:
                self.temperature = temperature
            return x * self.temperature

    f = make_primitive(Tempered())
    assert_close([f(X), f(X, 3.0)], [X, 3 * X])
    with pytest.raises(errors.UnsupportedCodeError, match="changes 'temperature'"):
        f(X)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_key_controls_a_global_generator_that_only_a_later_call_uses(draw):
    def code(x, augments=False):
        return x * draw() if augments else x + torch.rand_like(x)

    f, key = make_primitive(code), jax.random.key(0)
    f(X, rng=key), f(X, rng=key)
    expected = make_primitive(code)(X, True, rng=key)
    assert_close([f(X, True, rng=key), f(X, True, rng=key)], [expected] * 2, 0, 0)


CHANGES = {
    "transposed": lambda weight: setattr(weight, "data", weight.data.t()),
    "pruned": lambda weight: setattr(weight, "data", weight.data[:2]),
    "attribute": lambda weight: setattr(weight, "gain", 3.0),
    "new attribute": lambda weight: setattr(weight, "shift", 1.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_weight_that_keeps_its_storage(name, any_backend):
    def code(module, x):
        return module(x) * module.weight.gain + getattr(module.weight, "shift", 0)

    module = nn.Linear(3, 3, bias=False, device=DEVICE)
    module.weight.gain = 2.0
    f = make_primitive(module, method=code, backend=any_backend)
    f(X), f(X), f(X)
    CHANGES[name](module.weight)
    assert_close(f(X), code(module, tensor(X)))


def test_a_change_that_the_graph_does_not_show_compiles_nothing(compilations):
    module = nn.Linear(3, 2, device=DEVICE)
    module.history = []
    f, x = make_primitive(module, backend="graph"), normal(3)
    f(x)
    compilations.clear()
    module.history.append(1.0)
    result = f(x)
    assert not compilations
    assert_close(result, module(tensor(x)))


def test_a_key_that_is_hashed_by_its_contents_is_not_copied(any_backend):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Name:
        text: str

    module = nn.Linear(3, 2, device=DEVICE)
    module.gains, module.chosen = {Name("a"): 2.0}, frozenset([(Name("a"), 0)])

    def code(module, x):
        return module(x) * sum(module.gains[name] for name, _ in module.chosen)

    f = make_primitive(module, method=code, backend=any_backend)
    assert_close(f(X), code(module, tensor(X)))


def test_an_array_of_objects_leads_to_the_layer_that_runs(jit):
    module, layers = nn.Sequential(nn.Linear(3, 2, device=DEVICE)), np.empty(1, object)
    layers[0] = module[0]

    def doubled(module, x):
        with layers[0].register_forward_hook(lambda _, args, y: 2 * y):
            return module(x)

    assert_close(jit(make_primitive(module, method=doubled))(X), 2 * module(tensor(X)))


ARGS = types.SimpleNamespace(scale=2.0, shift=None, epoch=0)


class ReadsArgs(nn.Module):
    def forward(self, x):
        return x.new_tensor(x[x > 1].sum().item()) * ARGS.scale + (ARGS.shift or 0)


@pytest.mark.parametrize("setting", ["scale", "shift"])
def test_only_a_setting_that_a_method_names_outdates_a_compiled_caller(setting, monkeypatch):
    compiled = jax.jit(make_primitive(ReadsArgs()))
    assert compiled(X) == 10
    monkeypatch.setattr(ARGS, "epoch", 1)
    assert compiled(X) == 10
    monkeypatch.setattr(ARGS, setting, 3.0)
    with pytest.raises(AT_ANY_TIME, match=f"'ARGS.{setting}' has changed"):
        compiled(X).block_until_ready()


class Counts(nn.Linear):
    def __init__(self, is_read):
        super().__init__(3, 2, device=DEVICE)
        self.calls, self.is_read, self.gain = 0, is_read, 1.0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.gain * (self.calls if self.is_read else 1)


@pytest.mark.parametrize("gives_weights", [False, True])
def test_a_counter_takes_no_new_walk_and_hides_no_other_change(gives_weights, monkeypatch):
    module, walks = Counts(is_read=not gives_weights), []
    twin, f, walk = copy.deepcopy(module), make_primitive(module), snapshot.Walk
    params = f.params() if gives_weights else {}
    monkeypatch.setattr(snapshot, "Walk", lambda *args, **kw: walks.append(0) or walk(*args, **kw))
    for name, value in ("gain", 2.0), ("calls", 100), ("gain", 3.0):
        setattr(module, name, value), setattr(twin, name, value)
        for _ in range(4):
            assert_close(f.apply(params, X), twin(tensor(X)))
    assert (module.calls, len(walks)) == (twin.calls, 3)


def test_a_script_s_progress_bar_outdates_nothing():
    class MayReport(nn.Module):
        def forward(self, x, is_verbose=False):
            if is_verbose:
                tqdm(total=1).update()
            return x[x > 1].sum()

    with tqdm(total=2, mininterval=0) as bar:
        compiled = jax.jit(make_primitive(MayReport()))
        for _ in range(2):
            assert compiled(X) == 5
            bar.update()


def test_a_module_that_adds_its_hooks_on_first_use():
    """Each run gives them other keys."""

    class Hooking(nn.Linear):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.register_forward_hook(lambda *call: None)
            return super().forward(x)

    layer, x = Hooking(2, 2, device=DEVICE), jnp.ones(2)
    f = make_primitive(layer)
    for _ in range(2):
        assert_close(f(x), nn.Linear.forward(layer, tensor(x)))
