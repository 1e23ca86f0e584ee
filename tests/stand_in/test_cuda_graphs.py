"""The control flow of capture and replay. Only copies have values here, and kernels have none."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from torch import nn

import journal
from jaxtorch_prim import make_primitive
from steps import DEVICE, GPU, jax_step, key, recorded, zeros
from support import AT_ANY_TIME


@pytest.fixture(autouse=True)
def _switched_on(monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CUDA_GRAPHS", "1")


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(GPU)


def launched(entries):
    return [entry.name for entry in entries.of("launch")]


def test_graphs_are_off_unless_asked_for(monkeypatch):
    monkeypatch.delenv("JAXTORCH_PRIM_CUDA_GRAPHS")
    f, x = make_primitive(mlp()), zeros(4, 8)
    assert recorded(jax.jit(f), x).launches("CUDA graph") == 0
    assert "none, because JAXTORCH_PRIM_CUDA_GRAPHS=1 is not set" in f.explain(x)


@pytest.mark.parametrize("has_own_weights", [False, True])
def test_a_call_is_one_launch_and_at_most_a_check_of_the_weights(has_own_weights):
    f, x = make_primitive(mlp()), zeros(4, 8)
    args = (x,) if has_own_weights else (jax.device_put(f.params(), DEVICE), x)
    call = jax.jit(f if has_own_weights else f.apply)
    entries = recorded(call, *args)
    assert launched(entries) == ["CUDA graph"]
    assert (entries.of("launch")[0].amount, entries.bytes_copied, entries.synchronisations) == (
        3,
        0,
        0,
    )
    assert "CUDA graph: replayed without the GIL" in f.explain(x)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        call(*args)
    finally:
        sys.setprofile(None)
    ours = {code.co_name for code in called if "jaxtorch_prim/" in code.co_filename}
    assert "change" in ours if has_own_weights else not ours
    assert "graph" not in {code.co_name for code in called}


def test_a_training_step_with_dropout_and_batch_norm_is_two_graphs():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(2)
    attention = nn.TransformerEncoderLayer(64, 2, 32, batch_first=True)
    attention.self_attn.dropout = 0.0  # That one needs its key on the host.
    step = jax_step(nn.Sequential(*layers, attention).to(GPU), zeros(2, 3, 10, 10), key())
    assert [name for name in launched(step) if "fusion" not in name] == ["CUDA graph"] * 2
    assert step.synchronisations == 0


def test_capture_is_on_a_stream_of_its_own_and_leaves_torch_s_generator_alone():
    call, x = jax.jit(make_primitive(mlp())), zeros(4, 8)
    call(x).block_until_ready()
    state = torch.cuda.get_rng_state(GPU)
    entries = recorded(call, x, warm_ups=0)
    (begin,) = entries.of("begin capture")
    assert begin.stream not in {0, *(entry.stream for entry in entries.of("launch", "cublas"))}
    assert {entry.stream for entry in entries.of("captured", "cublas")} == {begin.stream}
    assert entries.synchronisations == 0
    assert torch.equal(torch.cuda.get_rng_state(GPU), state)


def numbered(n):
    return jax.device_put(np.full((2, 1 << 17), n, np.float32), DEVICE)


def test_arrays_that_keep_moving_are_copied_through_the_graph_s_own():
    call = jax.jit(make_primitive(torch.clone))
    inputs = [numbered(n) for n in range(20)]
    with journal.recording() as entries:
        results = jax.block_until_ready([*map(call, inputs)])
    assert [float(np.asarray(result).mean()) for result in results] == list(range(20))
    assert len(entries.of("begin capture")) == 5
    assert entries.launches("CUDA graph") == 14
    with ThreadPoolExecutor(4) as pool:
        means = pool.map(lambda x: float(np.asarray(call(x)).mean()), inputs * 3)
    assert list(means) == list(range(20)) * 3


def test_an_array_that_is_updated_in_place_is_copied_both_ways():
    def update(x, row):
        x = x.clone()
        x[1].copy_(row[0])
        return x

    call = jax.jit(make_primitive(update), donate_argnums=0)
    pairs = [(numbered(n), numbered(-n)) for n in range(10)]
    results = [call(*pair) for pair in pairs]
    assert [np.asarray(x).mean(1).tolist() for x in results] == [[n, -n] for n in range(10)]
    assert launched(recorded(call, numbered(0), pairs[0][1], warm_ups=0)) == ["CUDA graph"]


def test_a_changed_weight_stops_the_replay():
    model = mlp()
    call, x = jax.jit(make_primitive(model)), zeros(4, 8)
    assert launched(recorded(call, x)) == ["CUDA graph"]
    model[0].weight = nn.Parameter(model[0].weight.clone())
    with pytest.raises(AT_ANY_TIME, match="changed"):
        call(x).block_until_ready()


def test_each_device_gets_graphs_of_its_own():
    call = jax.jit(make_primitive(mlp()))
    for device in jax.devices():
        (launch,) = recorded(call, jax.device_put(zeros(4, 8), device)).of("launch")
        assert (launch.name, launch.device) == ("CUDA graph", device.local_hardware_id)


OBSTACLES = {
    "Python code": lambda x: x * x.nonzero().shape[0],
    "require needs the host": lambda x: x.long() * 3,
    "exponential_.default] needs the host": lambda x: x.clone().exponential_(),
    "_to_copy.default needs the host": lambda x: x.cpu().sin().to(x.device),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_program_that_needs_the_host_is_never_captured(reason):
    f, x = make_primitive(OBSTACLES[reason]), zeros(4)
    call = jax.jit(f)
    with journal.flags_read_as(True), journal.recording() as entries:
        jax.block_until_ready([call(x, rng=key()) for _ in range(3)])
        (line,) = (s for s in f.explain(x, rng=key()).splitlines() if s.startswith("CUDA graph"))
    assert not entries.of("begin capture")
    assert reason in line


@pytest.mark.filterwarnings("error")
def test_a_capture_that_fails_costs_nothing_but_the_attempt():
    f = make_primitive(torch.clone)
    call = jax.jit(f)
    with journal.captures_failing(), journal.recording() as entries:
        assert [float(np.asarray(call(numbered(n))).mean()) for n in range(5)] == list(range(5))
    assert (len(entries.of("begin capture")), entries.launches("CUDA graph")) == (1, 0)
    assert "its capture failed" in f.explain(numbered(0))
    # Torch's generator and allocator, and later captures, all still work.
    torch.rand(3, device=GPU)
    torch.cuda.empty_cache()
    assert launched(recorded(jax.jit(make_primitive(mlp())), zeros(4, 8))) == ["CUDA graph"]
