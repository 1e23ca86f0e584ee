"""The pool that serves torch's large CPU tensors during a call."""

import gc
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

from jaxtorch_prim import _native, make_primitive
from support import AT_ANY_TIME, DEVICE, lasting_log, on_cpu, run_python

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the pool holds host memory")

MB = 1 << 20


def in_a_call(work):
    """Returns what `work()` does, when the handler runs it."""
    results, note = lasting_log()
    f = make_primitive(lambda x: note(work()), has_side_effect=True, out_shapes=())
    jax.jit(f)(np.zeros(1, np.float32))
    jax.effects_barrier()
    return results.pop()


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8)


def freed_by(action):
    """Returns how many of the pool's bytes it frees. Other tests' garbage goes first."""
    for _ in range(3):
        gc.collect()
    before = _native.pool_bytes()
    action()
    return before - _native.pool_bytes()


def test_a_freed_tensor_s_pages_serve_the_next():
    def faults_after_one_more():
        filled(40 * MB, 1)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

    first, *_, last = in_a_call(lambda: [faults_after_one_more() for _ in range(40)])
    # New memory would take 20 faults for each tensor, even in huge pages.
    assert last - first < 400


def test_only_large_tensors_made_in_a_call_are_the_pool_s():
    kept = [in_a_call(lambda: [filled(100, 1), filled(MB, 2)]), filled(4 * MB, 3)]
    assert freed_by(kept.clear) == MB


def test_tensors_keep_their_values_whoever_makes_and_frees_their_neighbours():
    def churn(seed):
        random, live = np.random.default_rng(seed), {}
        for value in range(200):
            live[value] = filled(int(random.integers(MB // 32, 3 * MB)), value)
            if random.random() < 0.7:
                del live[random.choice(list(live))]
        return live

    with ThreadPoolExecutor(4) as threads:
        groups = list(threads.map(lambda seed: in_a_call(lambda: churn(seed)), range(4)))
    assert all(t.min() == t.max() == value for live in groups for value, t in live.items())
    assert freed_by(groups.clear) > 64 * MB


def test_a_kept_tensor_can_grow_and_be_shared():
    grown, shared = in_a_call(lambda: (filled(MB, 7), filled(MB, 8)))
    assert (grown.resize_(2 * MB)[:MB] == 7).all()
    assert (shared.share_memory_() == 8).all()


def test_a_tensor_that_no_machine_could_hold_is_torch_s_own_error():
    with pytest.raises(AT_ANY_TIME, match="can't allocate memory"):
        jax.block_until_ready(
            make_primitive(
                lambda x: x + torch.empty(2**60, dtype=torch.uint8)[0],
                backend="eager",
                out_shapes=jax.ShapeDtypeStruct((1,), np.float32),
            )(np.zeros(1, np.float32))
        )


PRELUDE = """
    import os, re, resource, sys, threading
    if limit := getattr(resource, sys.argv[1], None):
        resource.setrlimit(limit, (2**46, 2**46))
    import jax, numpy as np, torch
    from jaxtorch_prim import _native, make_primitive

    def resident(field="VmRSS"):
        return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

    def in_a_call(work):
        def code(x):
            work()
            return x

        x = np.zeros(1, np.float32)
        f = make_primitive(code, has_side_effect=True, out_shapes=jax.eval_shape(lambda: x))
        f(x).block_until_ready()

    def megabytes(count):
        return torch.ones(count, 2**18)

    in_a_call(lambda: megabytes(1))
    before = resident()
"""

KEEPS_A_TENSOR = """
    kept = []
    in_a_call(lambda: kept.append(megabytes(512)))
    assert resident() - before > 400
    print(_native.pool_bytes() >> 20, flush=True)
    if (child := os.fork()) == 0:
        os._exit(int(kept.pop().numpy().min() != 1))
    assert os.waitpid(child, 0)[1] == 0
    kept.pop()
    assert resident() - before < 128
"""


@pytest.mark.parametrize("how", ["on", "off", "RLIMIT_AS", "RLIMIT_DATA"])
def test_memory_goes_back_to_the_system_with_the_pool_and_without(how):
    environment = on_cpu(1) | {"JAXTORCH_PRIM_MEMORY_POOL": "0" if how == "off" else "1"}
    pooled = int(run_python(PRELUDE + KEEPS_A_TENSOR, how, env=environment).stdout)
    assert pooled == (512 if how == "on" else 0)


GROWS_BESIDE_ANOTHER_CALL = """
    started, done = threading.Event(), threading.Event()

    def wait_in_a_call():
        with jax.default_device(jax.devices()[1]):
            in_a_call(lambda: (started.set(), done.wait(120)))

    def grow():
        cache = megabytes(8)
        for _ in range(39):
            cache = torch.cat([cache, megabytes(8)])

    other = threading.Thread(target=wait_in_a_call, daemon=True)
    other.start()
    started.wait(120)
    in_a_call(grow)
    print(resident("VmHWM") - before, resident() - before)
    done.set()
    other.join()
"""


def test_holes_go_back_to_the_system_while_a_tensor_grows_and_while_other_calls_run():
    printed = run_python(PRELUDE + GROWS_BESIDE_ANOTHER_CALL, "on", env=on_cpu(2)).stdout
    peak, afterwards = map(int, printed.split())
    # The last two caches take 632 MB.
    assert 600 < peak < 800
    assert afterwards < 128


LIBRARY = """
#include <stdlib.h>
void* take(size_t bytes) { return malloc(bytes); }
void give(void* block) { free(block); }
void* make(size_t bytes) { return take(bytes); }
int drop(void* block) { give(block); return 0; }
"""

USES_LIBRARY = """
    import ctypes, sys
    from jaxtorch_prim import _native

    library = ctypes.CDLL(sys.argv[1])
    print(_native.use_pool(sys.argv[1], "take", "give"))
    library.make.restype = ctypes.c_void_p
    library.drop(ctypes.c_void_p(library.make(1 << 20)))
"""


@pytest.mark.parametrize(
    ("flags", "is_used"), [("-fno-plt -Wl,-z,relro,-z,now", True), ("-Wl,-Bsymbolic", False)]
)
def test_a_library_s_own_allocations_still_work_however_it_is_linked(flags, is_used, tmp_path):
    """Distributions protect the addresses that the pool replaces, or bind the calls for good."""
    compiler = os.environ.get("CXX", "g++")
    command = [compiler, "-xc", "-", "-shared", "-fPIC", *flags.split(), "-o", tmp_path / "a.so"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    assert run_python(USES_LIBRARY, tmp_path / "a.so").stdout.strip() == str(is_used)
