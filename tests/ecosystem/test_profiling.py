"""What a real `jax.profiler` trace holds."""

import contextlib
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive, profile_operators
from support import assert_close, normal


@pytest.fixture(autouse=True)
def _on_the_host():
    """XLA lays a GPU's events out differently."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def trace(folder, function, *args, scope=contextlib.nullcontext):
    """The result, and the trace's events. The function is compiled before the scope opens."""
    jax.block_until_ready(function(*args))
    with jax.profiler.trace(folder), scope():
        result = jax.block_until_ready(function(*args))
    [file] = folder.glob("**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    return result, [event for plane in planes for line in plane.lines for event in line.events]


def calls(events):
    """By name, without the number that XLA appends."""
    return {re.sub(r"\.\d+$", "", e.name): e for e in events if e.name.startswith("torch_")}


def operators(events, within=None):
    inside = [e for e in events if not within or within.start_ns <= e.start_ns < within.end_ns]
    return {e.name: dict(e.stats) for e in inside if e.name.startswith("aten.")}


def gradient_step(backend):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh())
    f = make_primitive(model, name="mlp", backend=backend)
    step = jax.jit(jax.grad(lambda params, x: (f.apply(params, x) ** 2).sum()))
    return step, f.params(), normal(3, 4)


def test_calls_are_named_after_their_functions_and_derivations(tmp_path):
    step, params, x = gradient_step("graph")
    sine = make_primitive(torch.sin)
    _, events = trace(tmp_path, jax.jit(lambda x: (step(params, sine(x)), jax.vmap(sine)(x))), x)
    assert set(calls(events)) == {
        "torch_sin",
        "torch_sin_vmap",
        "torch_mlp_forward",
        "torch_mlp_vjp",
    }
    assert not operators(events)


def test_the_switch_shows_operators_inside_their_calls_and_changes_no_value(backend, tmp_path):
    step, params, x = gradient_step(backend)
    result, events = trace(tmp_path / "on", step, params, x, scope=profile_operators)
    named = calls(events)
    backward = operators(events, named.pop("torch_mlp_vjp"))
    [forward] = (operators(events, call) for call in named.values())
    assert "aten.tanh_backward.default" in backward
    assert "aten.tanh_backward.default" not in forward
    assert any(stats.get("shapes", "").startswith("[5] [3x4] [4x5]") for stats in forward.values())

    plain, events = trace(tmp_path / "off", step, params, x)
    assert calls(events) and not operators(events)
    assert_close(result, plain, rtol=0, atol=0)


def test_the_switch_nests_and_reaches_calls_compiled_under_it(tmp_path):
    cosine = jax.jit(make_primitive(torch.cos))
    with profile_operators():
        with pytest.raises(KeyError), profile_operators():
            raise KeyError
        _, events = trace(tmp_path / "on", cosine, normal(3))
    assert any(name.startswith("aten.cos.") for name in operators(events))
    assert not operators(trace(tmp_path / "off", cosine, normal(3))[1])


def test_lazy_conjugation_and_random_numbers_are_the_same_under_the_switch(backend):
    f = make_primitive(lambda z: (z.mH @ z).real * torch.rand(3), backend=backend)
    z, key = jnp.asarray(normal(3, 3) + 1j * normal(3, 3, seed=1)), jax.random.key(0)
    with profile_operators():
        profiled = f(z, rng=key).block_until_ready()
    assert_close(profiled, f(z, rng=key))
