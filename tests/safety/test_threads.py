"""Calls from many threads and devices, and the per-thread state that they meet."""

import contextlib
import copy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hazards import at_call_time, fails, finish
from isolation import isolated
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, lasting_log, normal, tensor


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(DEVICE)


def variants(f, module, x, count):
    """Different weights for one module, and PyTorch's result for each."""
    own = f.params()
    weights = [{name: w * (1 + i / count) for name, w in own.items()} for i in range(count)]
    twin = copy.deepcopy(module)
    call = torch.func.functional_call
    return weights, [call(twin, jax.tree.map(tensor, w), tensor(x)) for w in weights]


@contextlib.contextmanager
def left_unchanged(module):
    parameters, values = list(module.parameters()), copy.deepcopy(module.state_dict())
    yield
    assert all(
        a is b and a.grad is None for a, b in zip(module.parameters(), parameters, strict=True)
    )
    assert_close(module.state_dict(), values, 0, 0)


@contextlib.contextmanager
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@isolated
def test_eight_threads_share_one_module(backend):
    module, x = mlp(), normal(8, 16)
    f = make_primitive(module, backend=backend)
    weights, expected = variants(f, module, x, 8)
    gradient = jax.grad(lambda p: f.apply(p, x).sum())
    reference = jax.grad(
        lambda p: (
            jnp.tanh(x @ p["0.weight"].T + p["0.bias"]) @ p["2.weight"].T + p["2.bias"]
        ).sum()
    )

    def work(i):
        assert_close(gradient(weights[i]), reference(weights[i]), atol=1e-5)
        for _ in range(20):
            assert_close(f.apply(weights[i], x), expected[i])

    with left_unchanged(module), frequent_switches(), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@isolated
def test_threads_do_not_make_a_known_signature_trace_again():
    traces, note = lasting_log()
    f = make_primitive(lambda x, mode: note(None) or x + 1, backend="graph")
    x = normal(2)
    finish(f, x, "fast")
    with frequent_switches(), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: finish(f, x, "fast"), range(2000)))
    assert len(traces) == 1


@isolated
def test_independent_calls_in_one_jit(backend):
    module, x = mlp(), normal(256, 16)
    f = make_primitive(module, backend=backend)
    weights, expected = variants(f, module, x, 32)
    run = jax.jit(lambda weights: [f.apply(w, x) for w in weights])
    with left_unchanged(module):
        for _ in range(3):
            assert_close(run(weights), expected)


@isolated
def test_every_device_runs_its_own_weights(backend):
    module, x = mlp(), normal(256, 16)
    f = make_primitive(module, backend=backend)
    weights, expected = variants(f, module, x, jax.device_count())
    stacked = jax.tree.map(lambda *w: np.stack(w), *weights)
    run = jax.pmap(f.apply, in_axes=(0, None))
    with left_unchanged(module):
        for _ in range(5):
            assert_close(list(run(stacked, np.asarray(x))), expected)


@isolated
def test_no_lock_keeps_two_calls_apart(backend):
    meeting = threading.Barrier(2, timeout=30)

    def meet(x):
        if x[0] > 0:
            meeting.wait()
        return x + 1

    f = make_primitive(at_call_time(meet), backend=backend)
    finish(f, jnp.zeros(2))
    inputs = [jax.device_put(jnp.ones(2), device) for device in (jax.devices() * 2)[:2]]
    # Otherwise XLA may run one call on the thread that has yet to deliver the other's input.
    jax.block_until_ready(inputs)
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda x: finish(f, x), inputs)), [np.full(2, 2)] * 2)


AMBIENT = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE.type, torch.bfloat16),
    "default_device": lambda: torch.device("meta"),
}


def thread_state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(DEVICE.type),
        torch.autograd.is_multithreading_enabled(),
        torch.get_default_device(),
    )


class Forces(nn.Linear):
    def forward(self, x):
        x = x.requires_grad_()
        energy = super().forward(x).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@pytest.mark.parametrize("traced_inside", [True, False])
@pytest.mark.parametrize("ambient", AMBIENT)
def test_the_callers_torch_state_changes_nothing(backend, ambient, traced_inside):
    module, x = Forces(4, 4, device=DEVICE), normal(2, 4)
    leaf = tensor(x, requires_grad=True)
    forces = module(leaf)
    expected = forces, torch.autograd.grad(forces.sum(), leaf)[0]
    f = make_primitive(module, backend=backend)

    def run():
        return f(x), jax.grad(lambda x: f(x).sum())(x)

    if not traced_inside:
        finish(run)
    with AMBIENT[ambient]():
        before = thread_state()
        inside = finish(run)
        assert thread_state() == before
    assert_close(inside, expected)
    assert_close(run(), expected)


def test_operands_that_were_made_in_inference_mode_are_not_used_outside_it():
    f, x = make_primitive(lambda x, total: total.add_(x.sin())), normal(4)
    loop = jax.jit(lambda total: f(x, total), donate_argnums=0)
    with torch.inference_mode():
        total = loop(jnp.zeros(4)).block_until_ready()
    assert_close(loop(total), 2 * jnp.sin(x))


@isolated
def test_state_that_the_code_sets_does_not_outlast_the_call(backend):
    def careless(x):
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled(DEVICE.type, True)
        return x + 1

    before = thread_state()
    for code in (careless, at_call_time(careless)):
        finish(make_primitive(code, backend=backend), normal(2))
        after = thread_state()
        torch.set_autocast_enabled(DEVICE.type, False)
        assert after == before


@pytest.mark.parametrize("size", [4, 1_000_000], ids=["one thread", "torch's pool"])
def test_denormals_keep_pytorchs_bits(backend, size):
    x = np.full(size, 1e-40, np.float32)
    expected = (2 * tensor(x)).cpu().numpy().view(np.int32)
    assert expected.all()
    f = make_primitive(lambda x: 2 * x, backend=backend)
    for call in (f, jax.jit(f)):
        np.testing.assert_array_equal(np.asarray(call(x)).view(np.int32), expected)


def test_xla_gets_its_denormal_mode_back(backend):
    f = make_primitive(lambda x: x + 1, backend=backend)
    tiny, two = np.full(4, 1e-40, np.float32), np.full(4, 2, np.float32)
    after_call = jax.jit(lambda a, b: a * f(b - 1))(tiny, two)
    assert np.asarray(after_call).tobytes() == np.asarray(jnp.multiply(tiny, two)).tobytes()


@pytest.mark.parametrize("callee", ["jnp", "warm jit", "wrapped"])
@isolated
def test_calling_jax_from_torch_code_is_a_prompt_error(backend, callee):
    inner = {
        "jnp": jnp.sin,
        "warm jit": jax.jit(lambda x: x + 1),
        "wrapped": make_primitive(torch.sin, backend=backend),
    }[callee]
    small = np.ones(2, np.float32)
    finish(inner, small)
    finish(inner, small)

    def calls_jax(x):
        return x + float(np.asarray(inner(small))[0])

    with fails("called JAX.*Move the JAX call outside"):
        finish(make_primitive(calls_jax, backend=backend), small)
    f = make_primitive(at_call_time(calls_jax), backend=backend)
    step = jax.jit(lambda x: f(x @ x))
    x = jnp.eye(256)
    with fails("called JAX.*Move the JAX call outside"):
        jax.block_until_ready([step(x) for _ in range(100)])
    assert np.isfinite(inner(small)).all()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="CUDA calls stay on the thread that XLA chose")
@pytest.mark.parametrize("small_calls_before", [0, 100])
@isolated
def test_long_calls_that_follow_each_other_share_one_thread(small_calls_before):
    threads = set()
    # These stay on XLA's threads and give them Python states, which must not hold later calls.
    small = make_primitive(torch.sin)
    small_step = jax.jit(lambda x: small((x @ x)[0, :4]))
    for _ in range(small_calls_before):
        finish(small_step, np.zeros((512, 512), np.float32))

    def slow(x):
        threads.add(threading.get_native_id())
        time.sleep(0.005)
        return x + 1

    shape = jax.ShapeDtypeStruct((512, 512), np.float32)
    f = make_primitive(slow, has_side_effect=True, out_shapes=shape)
    # XLA spreads these products over its pool, and goes on wherever the last part ends.
    step = jax.jit(lambda x: f(f(x @ x) @ x))
    for _ in range(10):
        assert step(np.zeros(shape.shape, np.float32))[0, 0] == 1
    assert len(threads - {threading.get_native_id()}) <= 1
