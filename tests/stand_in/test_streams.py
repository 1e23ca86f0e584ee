"""How calls are ordered against torch's streams and devices, from the events in the journal."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import journal
from jaxtorch_prim import make_primitive, to_jax, to_torch
from steps import DEVICE, GPU, recorded, zeros
from support import AT_ANY_TIME, run_python


def finished_before_each_launch(entries):
    """Returns, for each launch in turn, the numbers of the launches that are sure to be over."""
    streams, events, found = {}, {}, []
    for entry in entries:
        done = streams.setdefault((entry.device, entry.stream), set())
        if entry.kind == "record":
            events[entry.amount] = set(done)
        elif entry.kind == "wait":
            done |= events.get(entry.amount, set())
        elif entry.kind == "launch":
            found.append(set(done))
            done.add(len(found) - 1)
    return found


def is_one_chain(entries):
    return finished_before_each_launch(entries) == [
        set(range(n)) for n in range(entries.launches())
    ]


def between_two_updates(call, tensor):
    x = zeros(4, 4)

    def step():
        # Through .data, which no version counter sees.
        tensor.data.add_(1)
        with contextlib.suppress(*AT_ANY_TIME):
            call(x).block_until_ready()
        tensor.data.add_(1)

    return recorded(step)


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("reads", ["weights", "captured", "stream 0"])
def test_a_call_comes_between_torch_s_earlier_and_later_work(reads, on_side_stream, backend):
    layer = nn.Linear(4, 4, bias=False).to(GPU).requires_grad_(False)
    code = {"weights": layer, "captured": lambda x: x @ layer.weight, "stream 0": torch.sin}[reads]
    f = make_primitive(code, backend=backend, sync_default_stream=reads == "stream 0")
    with torch.cuda.stream(torch.cuda.Stream(GPU) if on_side_stream else None):
        entries = between_two_updates(jax.jit(f), layer.weight)
    assert entries.launches() >= 3 and is_one_chain(entries)
    assert entries.synchronisations == 0
    own = entries.of("launch", "sin_kernel|cublas")
    assert [entry.stream == 0 for entry in own] == [reads == "stream 0"]


def test_work_from_before_a_failure_is_still_waited_for():
    weight = torch.ones(4, device=GPU)

    def fails(x):
        raise KeyError((x * weight).shape)

    f = make_primitive(fails, backend="eager", out_shapes=lambda x: x)
    entries = between_two_updates(jax.jit(f), weight)
    assert entries.launches() == 3 and is_one_chain(entries)


def test_a_call_on_operands_and_literals_needs_no_events():
    f = make_primitive(lambda x: x * torch.arange(4.0, device=x.device))
    entries = between_two_updates(jax.jit(f), torch.ones(1, device=GPU))
    assert entries.launches() == 3 and not is_one_chain(entries)
    assert not [entry for entry in entries if entry.stream == 0 and entry.kind != "launch"]


def test_code_still_traces_after_the_current_device_has_changed():
    for device in [*jax.devices(), jax.devices()[0]]:
        with torch.cuda.device(device.local_hardware_id):
            f = make_primitive(lambda x: x.sin() + torch.ones(3, device=x.device), backend="graph")
            step = jax.jit(jax.grad(lambda x, f=f: f(x).sum()))
            for target in jax.devices():
                entries = recorded(step, jnp.zeros(3, device=target)).of("launch")
                assert {entry.device for entry in entries} == {target.local_hardware_id}


@pytest.mark.parametrize("is_module", [False, True])
def test_a_tensor_on_another_gpu_is_copied_over(backend, is_module):
    layer = nn.Linear(4, 4).to("cuda:0")
    f = make_primitive(layer if is_module else lambda x: layer(x), backend=backend)
    step = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))
    entries = recorded(step, zeros(2, 4), flags=False).of("launch", "cublas")
    assert len(entries) >= 2 and {entry.device for entry in entries} == {GPU.index}


def test_each_device_runs_its_own_shard_and_never_waits():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    f = make_primitive(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(GPU))

    def step(x, key):
        return jax.grad(lambda x: (f(x, rng=key) ** 2).sum())(x)

    rows = jax.P("rows")
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows))
    x = jnp.zeros((8, 4), device=jax.NamedSharding(mesh, rows))
    entries = recorded(mapped, x, jax.random.key(0))
    assert sorted(entry.device for entry in entries.of("launch", "draw_noise")) == [0, 1]
    assert entries.synchronisations == 0


# Copies are real on the stand-in, so these can compare what no kernel has touched.


def test_a_pinned_array_becomes_a_tensor_on_the_host():
    pinned = zeros(1).sharding.with_memory_kind("pinned_host")
    tensor = to_torch(jax.device_put(np.arange(4, dtype=np.float32), pinned))
    assert tensor.is_cpu and tensor.tolist() == [0, 1, 2, 3]


def test_a_shared_array_cannot_be_donated_and_a_copied_one_can():
    array = jax.device_put(np.ones(4096, np.float32), DEVICE)
    tensor = to_torch(array)
    donating = jax.jit(lambda x: x + 1, donate_argnums=0)
    with pytest.raises(AT_ANY_TIME, match="external reference"):
        donating(array)
    assert tensor.tolist() == [1] * 4096
    array = jax.device_put(np.ones(4096, np.float32), DEVICE)
    copy = to_torch(array, copy=True)
    donating(array)
    assert array.is_deleted() and copy.tolist() == [1] * 4096


def test_an_exchange_shares_memory_and_never_waits():
    array = zeros(64).block_until_ready()
    with journal.recording() as entries:
        tensor = to_torch(array)
        back = to_jax(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == back.unsafe_buffer_pointer()
    assert (entries.synchronisations, entries.bytes_copied) == (0, 0)


@pytest.mark.parametrize(
    "settings, warnings",
    [
        ({}, 1),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0),
        ({"XLA_CLIENT_MEM_FRACTION": ".4"}, 0),
    ],
)
def test_the_readme_s_example_runs_and_warns_once_of_preallocation(settings, warnings):
    from test_docs import ROOT, python_blocks

    (example,) = (block for block in python_blocks(ROOT / "README.md") if "cuda" in block)
    environment = {n: v for n, v in os.environ.items() if n != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    check = "\nassert next(model.parameters()).is_cuda and jax.default_backend() == 'gpu'"
    done = run_python(example + check, env=environment | settings | {"PYTHONWARNINGS": "always"})
    assert done.stderr.count("XLA_PYTHON_CLIENT_PREALLOCATE=false") == warnings


def test_running_out_of_memory_names_preallocation():
    f = make_primitive(lambda x: x + x[0].expand(2**40).contiguous()[-1])
    with pytest.raises(AT_ANY_TIME, match="XLA_PYTHON_CLIENT_PREALLOCATE"):
        f(zeros(4)).block_until_ready()
