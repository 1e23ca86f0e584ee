"""Exit, Ctrl-C, pickling, the persistent compilation cache and exported computations."""

import copy
import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hazards import fails, finish
from isolation import isolated

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, run_python, tensor

IN_FLIGHT = """
    import atexit, sys, time
    import jax, jax.numpy as jnp, torch
    from jaxtorch_prim import make_primitive

    def report(x):
        time.sleep(0.2)
        print("side effect", flush=True)

    f = make_primitive(lambda x: torch.tanh(x @ x), backend=sys.argv[1])
    atexit.register(lambda: print("at exit", f(jnp.zeros((1, 1))).item(), flush=True))
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: f(x), x))
    effect = make_primitive(report, has_side_effect=True, out_shapes=())
    x = loop(jnp.eye(128), 1).block_until_ready()
    jax.jit(lambda x: effect(x @ x))(x)
    for _ in range(20):
        x = loop(x, 20)
    sys.exit(7)
"""


def test_the_interpreter_exits_cleanly_with_calls_in_flight(backend):
    done = run_python(IN_FLIGHT, backend, check=False)
    assert done.returncode == 7, done.stderr
    assert sorted(done.stdout.splitlines()) == ["at exit 0.0", "side effect"]
    assert "Traceback" not in done.stderr and "terminate" not in done.stderr


@pytest.mark.parametrize("loop", ["python", "compiled"])
@isolated
def test_ctrl_c_stops_a_long_loop(backend, loop):
    f, x = make_primitive(torch.sin, backend=backend), normal(4)

    def in_python(x, n):
        for _ in range(n):
            x = f(x)
        return x

    compiled = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: f(x), x))
    run = in_python if loop == "python" else compiled
    finish(run, x, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises((KeyboardInterrupt, RuntimeError, ValueError)) as caught:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        # Each has an end, since JAX cannot cancel a loop that runs on a thread of XLA's.
        while True:
            finish(run, x, 10_000)
    assert caught.type is KeyboardInterrupt or "KeyboardInterrupt" in str(caught.value)
    assert_close(f(x), jnp.sin(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_has_weights_of_its_own(backend, duplicate):
    module, x = torch.nn.Linear(3, 2, device=DEVICE), normal(3)
    f, expected = make_primitive(module, backend=backend), module(tensor(x))
    finish(f, x)
    twin = duplicate(f)
    f.load(jax.tree.map(jnp.zeros_like, f.params()))
    assert_close(jax.jit(twin)(x), expected)
    assert_close(f(x), np.zeros(2))


def values_and_gradients(wrappers, x):
    return jax.device_get([jax.value_and_grad(lambda x, f=f: f(x).sum())(x) for f in wrappers])


def test_a_wrapped_module_works_in_a_spawned_process():
    module, x = torch.nn.Linear(3, 2, device=DEVICE), np.ones(3, np.float32)
    wrappers = [make_primitive(module, backend=backend) for backend in ("eager", "graph")]
    expected = [(module(tensor(x)).sum(), module.weight.sum(0))] * 2
    compiled = [jax.jit(f) for f in wrappers]
    before = [finish(f, x) for f in compiled]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(values_and_gradients, wrappers, x).result(180), expected)
    # Sending a tensor moves it to shared memory, which is no change of its values.
    assert_close([f(x) for f in compiled], before)


CACHED = """
    import json, sys
    import jax, numpy as np, torch
    from jaxtorch_prim import make_primitive

    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.register_buffer("factor", torch.tensor(factor))

        def forward(self, x):
            return x * self.factor

    # The same name and the same bytecode, so that nothing but the key tells them apart.
    def calling(function):
        return lambda x: function(x)

    code = {"sin": calling(torch.sin), "cos": calling(torch.cos), "2": Scale(2.0), "3": Scale(3.0)}
    wrappers = {
        f"{backend} {name}": make_primitive(code[name], backend=backend)
        for backend in ("eager", "graph")
        for name in sys.argv[2:]
    }
    values = {name: float(jax.jit(f)(np.float32(1))) for name, f in wrappers.items()}
    counts = [events.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")]
    print(json.dumps([values, *counts]))
"""


def test_the_persistent_cache_hits_and_never_runs_another_function(tmp_path):
    right = {"sin": np.sin(1), "cos": np.cos(1), "2": 2.0, "3": 3.0}
    expected = {f"{b} {name}": value for b in ("eager", "graph") for name, value in right.items()}
    for order, counts in ((right, [0, 8]), (reversed(right), [8, 0])):
        values, *hits_and_misses = json.loads(run_python(CACHED, tmp_path, *order).stdout)
        assert_close(values, expected)
        assert hits_and_misses == counts


def export(backend, x):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxtorch_prim_call")]
    f = jax.jit(make_primitive(torch.sin, backend=backend))
    return jax.export.export(f, disabled_checks=allowed)(x)


def test_an_exported_computation_runs_where_it_was_made(backend):
    x = normal(3)
    exported = export(backend, x)
    gc.collect()
    assert_close(exported.call(x), jnp.sin(x))


@isolated
def call_exported(artefact):
    x = normal(3)
    # The same function is wrapped here too, but nothing says that its weights are the same.
    local, _ = [export(backend, x) for backend in ("eager", "graph")]
    # What `deserialize` would give, which needs the optional flatbuffers package.
    loaded = dataclasses.replace(local, mlir_module_serialized=artefact)
    with fails("'sin'.*not in this process.*make_primitive"):
        finish(loaded.call, x)


def test_an_exported_computation_elsewhere_is_a_clear_error(backend):
    call_exported(artefact=export(backend, normal(3)).mlir_module_serialized)
