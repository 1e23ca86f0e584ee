"""The control flow of capture and replay. Only copies have values here, and kernels have none."""

import ctypes
import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from torch import nn

import journal
from jaxtorch_prim import make_primitive
from jaxtorch_prim.kernels import planner
from jaxtorch_prim.runtime import capturing, cuda, handler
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
    # XLA's own kernels compute the loss between the two.
    ours = [name for name in launched(step) if not re.search("fusion|phased_block_cluster", name)]
    assert ours == ["CUDA graph"] * 2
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


@pytest.mark.parametrize("is_module", [False, True])
def test_a_weight_whose_memory_has_moved_is_captured_again(is_module):
    class Weight(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((2, 1 << 17), 1.0).to(GPU))

        def forward(self, x):
            return self.weight.clone()

    module = Weight()
    call, x = jax.jit(make_primitive(module if is_module else lambda x: module(x))), zeros(1)
    assert launched(recorded(call, x, warm_ups=8)) == ["CUDA graph"]
    # As an offloading library does. No version counter sees either step.
    storage = module.weight.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    module.weight.data.copy_(torch.full(module.weight.shape, 7.0))
    assert [float(np.asarray(call(x)).mean()) for _ in range(8)] == [7] * 8
    assert launched(recorded(call, x)) == ["CUDA graph"]


@pytest.fixture
def working_copy_kernel():
    """Has the handler's launches of `many_copies` copy, as their parameters say. Lists them."""
    driver, pointer, launches = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, []
    slots = planner.SLOT_COUNTS[-1]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 7, pointer, pointer)
    def launch(name, blocks, *rest):
        launches.append(name.decode())
        stream, parameters = rest[-2], ctypes.cast(rest[-1], ctypes.POINTER(pointer))
        for slot in range(slots):
            source, destination = (pointer.from_address(parameters[i + slot]) for i in (0, slots))
            vectors = ctypes.c_int32.from_address(parameters[2 * slots + 3 * slot + 1]).value
            size = ctypes.c_size_t(16 * vectors)
            driver.cuMemcpyDtoDAsync_v2(destination, source, size, pointer(stream))
        return 0

    cuda.prepare()
    real = [handler.address_in("libcuda.so.1", name) for name in cuda.DRIVER_FUNCTIONS]
    handler.native.use_cuda_driver(*real[:-1], ctypes.cast(launch, pointer).value)
    yield launches
    handler.native.use_cuda_driver(*real)


def test_many_arrays_that_move_are_copied_by_one_launch_each_way(working_copy_kernel):
    def clones(arrays):
        # Into XLA's own buffers, by copies, which are real here.
        return [array.clone() for array in arrays]

    def arrays(call):
        values = [np.full(4 * n, 100 * call + n, np.float32) for n in range(1, 41)]
        return jax.block_until_ready(jax.device_put(values, DEVICE))

    call, inputs = jax.jit(make_primitive(clones)), [*map(arrays, range(9))]
    results = jax.block_until_ready([*map(call, inputs[:-1])])
    working_copy_kernel.clear()
    with journal.recording() as entries:
        results.append(jax.block_until_ready(call(inputs[-1])))
    assert (working_copy_kernel, launched(entries)) == (["many_copies"] * 2, ["CUDA graph"])
    # The fixture's own copies, one for each slot, and no others.
    assert len(entries.of("copy")) == 2 * planner.SLOT_COUNTS[-1]
    jax.tree.map(np.testing.assert_array_equal, results, inputs)


def test_programs_share_one_pool_and_workspace_until_the_last_is_gone():
    def captured():
        call = jax.jit(make_primitive(mlp()))
        assert launched(recorded(call, zeros(4, 8))) == ["CUDA graph"]
        return call

    calls = [captured()]
    before = torch.cuda.memory_reserved(GPU)
    calls += [captured() for _ in range(4)]
    assert torch.cuda.memory_reserved(GPU) - before < 4 << 20
    del calls[0]
    gc.collect()
    assert launched(recorded(calls[0], zeros(4, 8))) == ["CUDA graph"]
    calls.clear()
    jax.clear_caches()
    gc.collect()
    captured()


def test_nothing_is_collected_or_destroyed_during_a_capture():
    x, seen = torch.zeros(4, device=GPU), []

    def is_alive(graph):
        try:
            return bool(graph.raw_cuda_graph_exec())
        except RuntimeError:
            return False

    def allocate_and_retire():
        x.sin()
        gc.callbacks.append(note := lambda *_: seen.append("a collection"))
        kept = [[] for _ in range(100 * gc.get_threshold()[0])]
        gc.callbacks.remove(note)
        capturing.retire([first])
        seen.append(is_alive(first))
        return kept

    with torch.cuda.device(GPU):
        first = capturing.capture(x.cos)
        capturing.retire([capturing.capture(allocate_and_retire)])
    assert seen == [True]
    assert gc.isenabled() and not is_alive(first)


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
