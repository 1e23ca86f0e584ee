"""jax.distributed, and the persistent cache, where another process compiles for this one."""

import re
from pathlib import Path

import pytest
import torch

from support import assert_close, free_address, on_cpu, run_python, run_together

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_on_a_cluster.py"


def train(*commands, devices):
    return run_together(EXAMPLE, *(["--steps=21", *c] for c in commands), devices=devices)


def test_two_processes_lower_the_same_program_and_train_to_the_weights_of_one(tmp_path):
    pytest.importorskip("optax")
    shared = f"--coordinator={free_address()}", "--processes=2", f"--save={tmp_path / 'two'}"
    outputs = train([*shared, "--process=0"], [*shared, "--process=1"], devices=2)
    outputs += train([f"--save={tmp_path / 'one'}"], devices=4)
    assert len({re.search(r"program (\w+)", output)[1] for output in outputs}) == 1
    first, last = map(float, re.findall(r"loss (\S+)", outputs[0]))
    assert last < first / 2
    assert_close(*(dict(torch.load(tmp_path / name)) for name in ("two", "one")), atol=1e-5)


CACHED = """
    import sys, jax, numpy as np, torch
    from jaxtorch_prim import make_primitive

    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    f = make_primitive(module, data_parallel=True)
    x = torch.randn(8, 3, requires_grad=True)
    module(x).sum().backward()
    # Two shards on four devices, which only the partitioner finds out.
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    rows = jax.device_put(x.detach().numpy(), jax.NamedSharding(mesh, jax.P("x")))
    events.clear()
    found = jax.jit(jax.grad(lambda x: f(x).sum()))(rows)
    np.testing.assert_allclose(found, x.grad, atol=1e-6)
    print(events.count("/jax/compilation_cache/cache_hits"))
"""


def test_an_executable_from_the_persistent_cache_finds_its_shards_programs(tmp_path):
    hits = [run_python(CACHED, tmp_path, env=on_cpu(4)).stdout.strip() for _ in range(2)]
    assert hits == ["0", "1"]


CHOOSING = """
import os, sys, jax, torch
from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.fastest import timing

address, process, quickest, os.environ["JAXTORCH_PRIM_CACHE_DIR"] = sys.argv[1:]
if address != "alone":
    jax.distributed.initialize(address, 2, int(process))
timing.side_by_side = lambda runs, *_: {name: 1e-3 if name == quickest else 2e-3 for name in runs}
os.environ["CXX"] = "no-such-compiler"
print(make_primitive(torch.sin, backend="fastest").explain(jax.numpy.ones(3)))
"""


def test_the_processes_of_a_job_make_one_choice_though_their_timings_differ(tmp_path):
    script = tmp_path / "choosing.py"
    script.write_text(CHOOSING)

    def winners(address):
        first = [address, "0", "graph", tmp_path / "first"]
        second = [address, "1", "xla", tmp_path / "second"]
        outputs = run_together(script, first, second, devices=1)
        return {re.search(r"Backend: (\w+), because", output)[1] for output in outputs}

    assert winners("alone") == {"graph", "xla"}
    assert len(winners(free_address())) == 1
