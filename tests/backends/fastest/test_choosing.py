"""How `backend="fastest"` measures, checks, chooses and remembers."""

import logging
import os
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from forcing import set_times
from torch import nn

from jaxtorch_prim import make_primitive, make_torch_function
from jaxtorch_prim._compat import jax_distributed
from jaxtorch_prim.backends import progress
from jaxtorch_prim.backends.fastest import timing
from jaxtorch_prim.backends.stablehlo import table
from jaxtorch_prim.errors import InvalidValueError, SetupError
from support import DEVICE, assert_close, lasting_log, normal, tensor

XLA_WINS = {"graph": 2e-3, "xla": 1e-3}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    return tmp_path / "fastest"


def fastest(fn, **options):
    return make_primitive(fn, backend="fastest", **options)


def explained(fn, *args, **options):
    return fastest(fn, **options).explain(*args).partition("\n\n")[0]


def wave(x):
    return x.sin() * 2


def test_each_program_of_a_gradient_is_really_timed():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).to(DEVICE), normal(5, 2, 3)
    f = fastest(model)
    step = jax.vmap(jax.grad(lambda params, x: f.apply(params, x).sum()), (None, 0))
    text = f.explain(step, f.params(), x)
    times = [line.split(": ") for line in text.splitlines() if line.endswith("µs")]
    assert [name.strip() for name, _ in times] == ["graph", "xla"] * 2
    model(tensor(x)).sum().backward()
    found = jax.tree.map(lambda rows: rows.sum(0), jax.jit(step)(f.params(), x))
    assert_close(found, {name: p.grad for name, p in model.named_parameters()}, atol=1e-5)


@pytest.mark.parametrize(("xla", "winner"), [(1e-3, "xla"), (3e-3, "graph"), (1.99e-3, "graph")])
def test_the_quickest_wins_and_a_tie_goes_to_the_default(xla, winner, monkeypatch):
    set_times(monkeypatch, {"graph": 2e-3, "xla": xla})
    text = fastest(wave).explain(normal(3))
    assert text.startswith(f"Backend: {winner}, because it was the fastest")
    assert "graph: 2,000 µs" in text and ("stablehlo.sine" in text) == (winner == "xla")


def test_a_choice_is_remembered_until_its_entry_is_damaged(monkeypatch, folder):
    set_times(monkeypatch, XLA_WINS)
    first = explained(wave, normal(3))
    timed = set_times(monkeypatch, {"graph": 1e-3, "xla": 2e-3})
    assert explained(wave, normal(3)) == first and not timed
    assert explained(wave, normal(4)).startswith("Backend: graph")
    for entry in folder.glob("*.json"):
        entry.write_text(entry.read_text()[:20])
    assert explained(wave, normal(3)).startswith("Backend: graph")


def test_a_candidate_with_a_wrong_result_is_rejected(monkeypatch):
    set_times(monkeypatch, XLA_WINS)
    monkeypatch.setitem(table.RULES, "sin", table.Rule(lambda x: 1.01 * jnp.sin(x), False))
    assert "xla: rejected, as result 0 differs" in explained(wave, normal(3))
    assert_close(jax.jit(fastest(wave))(normal(3)), wave(tensor(normal(3))))


@pytest.mark.parametrize(
    "function", [lambda x: (x + 2.0**23) - 2.0**23, lambda x: (x.relu() + 1e-44).log()]
)
def test_arithmetic_that_xla_may_change_gets_pytorchs_result(function, monkeypatch):
    set_times(monkeypatch, XLA_WINS)
    x = 10 * normal(9)
    assert_close(jax.jit(fastest(function))(x), function(tensor(x)))


def test_measuring_runs_no_python_and_leaves_the_generator_alone():
    def count_runs(backend):
        runs, note = lasting_log()

        def branching(x):
            note(1)
            return (x if (x > 0).all() else -x).log().sum() + torch.rand((), device=DEVICE)

        f = make_primitive(branching, backend=backend)
        step = jax.value_and_grad(lambda x: f(x, rng=jax.random.key(0)))
        assert (backend == "fastest") == ("xla: " in f.explain(step, jnp.ones(3)))
        return len(runs)

    state = torch.get_rng_state()
    assert count_runs("fastest") == count_runs("auto")
    assert torch.equal(state, torch.get_rng_state())


def test_a_graph_that_rejects_made_up_values_is_timed_on_its_examples(monkeypatch, folder):
    set_times(monkeypatch, XLA_WINS)

    def lookup(table, ids):
        return table[ids - 100]

    args = normal(3, 2), jnp.array([101, 102])
    assert "Nothing was timed: the values at hand" in explained(lookup, *args)
    assert not list(folder.glob("*.json"))
    assert explained(lookup, *args, example_args=args).startswith("Backend: xla")


@torch.library.custom_op("choosing::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x / x.norm().item(), "it has no graph"),
        (lambda x: x[x > 0].cumsum(0).sum(), "its sizes depend on values"),
        (lambda x: double(x), "a custom operator"),
    ],
)
def test_code_that_no_compiler_takes_runs_as_on_the_default(function, why):
    x = normal(6)
    assert f"Nothing was timed: {why}" in explained(function, x)
    assert_close(jax.jit(fastest(function))(x), function(tensor(x)))


def test_inductor_is_skipped_without_a_compiler_or_a_gain(monkeypatch):
    set_times(monkeypatch, {"graph": 1.0, "xla": 2.0})
    assert "inductor: skipped, as there is no C++ compiler" in explained(wave, normal(3))
    set_times(monkeypatch, {"graph": 1e-5, "xla": 2e-5})
    assert "inductor: skipped, as there is little to gain" in explained(wave, normal(4))


def test_the_budget_is_a_setting(monkeypatch):
    set_times(monkeypatch, {"graph": 1.0})
    monkeypatch.setenv("JAXTORCH_PRIM_TUNING_SECONDS", "5")
    assert "xla: skipped, as it might overrun the budget" in explained(wave, normal(3))
    monkeypatch.setenv("JAXTORCH_PRIM_TUNING_SECONDS", "0")
    assert "Nothing was timed" in explained(wave, normal(3))
    monkeypatch.setenv("JAXTORCH_PRIM_TUNING_SECONDS", "soon")
    with pytest.raises(InvalidValueError, match="whole number of seconds"):
        explained(wave, normal(3))


def test_long_work_is_announced(monkeypatch, caplog):
    set_times(monkeypatch, XLA_WINS)
    monkeypatch.setattr(progress, "NOTICE_SECONDS", 0)
    with caplog.at_level(logging.WARNING, "jaxtorch_prim"):
        explained(wave, normal(3))
    assert "compiling 'wave' as \"xla\" to time it, within 90 s" in caplog.text


def test_a_folder_that_cannot_be_made_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="JAXTORCH_PRIM_CACHE_DIR"):
        explained(wave, normal(3))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_shards_program_is_timed(kind, monkeypatch):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    timed = set_times(monkeypatch, XLA_WINS)
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(DEVICE), normal(8, 3)
    f, mesh = fastest(model, data_parallel=True), jax.make_mesh((2,), ("rows",), (kind,))
    with jax.set_mesh(mesh):
        found = jax.jit(f)(jax.device_put(x, jax.P("rows")))
    assert "xla" in timed and found.addressable_shards[0].data.shape == (4, 2)
    assert_close(found, model(tensor(x)))


def test_results_are_compared_up_to_rounding():
    def differs(found, expected):
        arrays = ([np.asarray(x, np.float32) for x in side] for side in (found, expected))
        return timing.first_difference(*arrays, 1e-3)

    assert differs([[1, 2.0001], [1e-9]], [[1, 2], [-1e-9]]) is None
    assert differs([[1, 2], [3.1]], [[1, 2], [3]]) == 1
    assert differs([[1, -np.inf]], [[1, -np.inf]]) is None
    assert differs([[1, np.nan]], [[1, 2]]) == differs([[1, 2]], [[1, np.inf]]) == 0
    assert timing.first_difference([np.array([1, 2])], [np.array([1, 3])], 1) == 0


def test_a_choice_does_not_serve_the_same_code_with_other_numbers(monkeypatch):
    set_times(monkeypatch, XLA_WINS)

    def shifting(by):
        return lambda x: (x + torch.tensor(by)) - torch.tensor(by)

    assert explained(shifting(1.0), normal(3)).startswith("Backend: xla")
    timed = set_times(monkeypatch, XLA_WINS)
    explained(shifting(1.0), normal(3))
    assert not timed
    explained(shifting(1e8), normal(3))
    assert timed


def test_a_process_keeps_the_choice_of_its_job(monkeypatch):
    table = {}
    client = types.SimpleNamespace(key_value_set=table.setdefault, key_value_try_get=table.get)
    with monkeypatch.context() as job:
        job.setattr(jax_distributed, "_state", types.SimpleNamespace(client=client))
        job.setenv("JAXTORCH_PRIM_CACHE_DIR", os.environ["JAXTORCH_PRIM_CACHE_DIR"] + "/other")
        set_times(monkeypatch, XLA_WINS)
        first = explained(wave, normal(3))
    timed = set_times(monkeypatch, {"graph": 1e-3, "xla": 2e-3})
    with monkeypatch.context() as job:
        job.setattr(jax_distributed, "_state", types.SimpleNamespace(client=client))
        assert explained(wave, normal(3)) == first
    assert explained(wave, normal(3)) == first and not timed


def test_a_call_from_code_that_is_being_traced_does_not_wait_for_ever():
    inner = fastest(lambda x: nn.functional.gelu(x).sum())
    in_torch = make_torch_function(lambda x: inner(x) * 2)

    def outer(x):
        y = in_torch(x)
        return y if y > 0 else -y

    x = jnp.ones(3)
    assert_close(jax.jit(make_primitive(outer))(x), 2 * nn.functional.gelu(tensor(x)).sum())


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only a CPU's threads hinder each other")
@pytest.mark.parametrize(("xla", "backward"), [(1.2e-3, "xla"), (2.5e-3, "graph")])
def test_a_backward_pass_follows_its_forward_pass_unless_it_gains_much(xla, backward, monkeypatch):
    times = iter([XLA_WINS] * 3 + [{"graph": 1e-3, "xla": xla}] * 3)

    def side_by_side(runs, *_):
        seconds = next(times)
        return {name: seconds[name] for name in runs}

    monkeypatch.setattr(timing, "side_by_side", side_by_side)
    f = fastest(lambda x: x.tanh().exp().sum())
    text = f.explain(jax.grad(f), normal(8))
    assert re.findall(r"Backend: (\w+), because", text) == ["xla", backward]
