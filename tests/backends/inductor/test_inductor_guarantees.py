"""What docs/reference/guarantees.md promises holds for compiled code too."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.inductor.executable import Executable
from support import DEVICE, assert_close, normal, tensor

slow = pytest.mark.slow_compile
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a fault on a GPU stops the device")
FAILURES = (RuntimeError, ValueError)
SIZE = 2**15


def small_model():
    return nn.Sequential(nn.Conv1d(3, 4, 2), nn.ReLU(inplace=True), nn.Linear(4, 2)).to(DEVICE)


def weights_as_operands(model):
    """Compiled once for all the tests, which find it in the cache."""
    f = make_primitive(model, backend="inductor")
    return jax.jit(f.apply), f.params()


def test_the_handler_runs_it_with_no_python(monkeypatch):
    model, x = small_model(), normal(2, 3, 5)
    monkeypatch.setattr(Executable, "build", lambda *_: pytest.fail("Python was called"))
    apply, params = weights_as_operands(model)
    assert_close(apply(params, x), model(tensor(x)))


def test_many_threads_at_once():
    model = small_model()
    apply, params = weights_as_operands(model)
    inputs = [normal(2, 3, 5, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda x: [apply(params, x) for _ in range(200)], inputs)
        for x, results in zip(inputs, found, strict=True):
            assert_close(jnp.stack(results), model(tensor(x)).expand(200, -1, -1, -1))


def test_the_callers_torch_modes_stay_out():
    model, x = small_model(), normal(2, 3, 5)
    apply, params = weights_as_operands(model)
    expected = model(tensor(x))
    for mode in torch.autocast(DEVICE.type), torch.inference_mode(), torch.device("meta"):
        with mode:
            found = [apply(params, x).block_until_ready() for _ in range(3)]
        assert_close(found, [expected] * 3)


def test_modules_and_libraries_are_freed(cache_folder):
    def loaded():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[-1] for line in lines if str(cache_folder) in line}

    def collect():
        for _ in range(3):
            jax.clear_caches()
            gc.collect()
            time.sleep(0.05)

    collect()
    before, model = loaded(), small_model()
    apply, params = weights_as_operands(model)
    apply(params, normal(2, 3, 5)).block_until_ready()
    assert loaded() > before
    alive = weakref.ref(model)
    del model, apply
    collect()
    assert alive() is None
    assert loaded() == before


@slow
def test_own_weights_are_read_in_place_and_a_change_raises():
    model, x = small_model(), normal(2, 3, 5)
    f = make_primitive(model, backend="inductor")
    caller = jax.jit(lambda x: f(x))
    assert_close(caller(x), model(tensor(x)))
    assert "checked that no weight has changed" in f.explain(x)
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(FAILURES, match=r"f\.apply"):
        caller(x).block_until_ready()
    assert_close(f(x), model(tensor(x)))


def risky(table, index, token, numerator, divisor, large, probability):
    return {
        "indexed": table[index] * 1,
        "embedded": F.embedding(token, table),
        "quotient": numerator // divisor,
        "remainder": numerator % divisor,
        "large": large * 2**20,
        "entropy": F.binary_cross_entropy(probability, probability.flip(0)),
    }


@pytest.fixture
def risky_call(monkeypatch):
    """Large enough for its loops to be shared between threads, where an exception is fatal."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    f, steps = make_primitive(risky, backend="inductor"), np.arange(SIZE, dtype=np.int32)
    sound = {
        "table": np.float32(1e-42) * np.arange(80, dtype=np.float32).reshape(10, 8),
        "index": steps % 20 - 10,
        "token": steps % 10,
        "numerator": steps - 99,
        "divisor": 2 * (steps % 8) - 7,
        "large": steps % 5,
        "probability": np.linspace(0, 1, SIZE, dtype=np.float32),
    }
    return (lambda **arrays: jax.block_until_ready(f(**arrays))), sound


@on_cpu
def test_denormals_and_integer_division_are_exact(risky_call):
    call, sound = risky_call
    found = call(**sound)
    expected = risky(
        **{n: tensor(a).long() if a.dtype.kind == "i" else tensor(a) for n, a in sound.items()}
    )
    assert_close(found.pop("entropy"), expected.pop("entropy"))
    assert np.asarray(found["indexed"]).any()
    assert_close(found, expected, 0, 0)


@on_cpu
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("index", 10, "index 10 is out of bounds"),
        ("index", -11, "index -11 is out of bounds"),
        ("token", 2**30, r"index out of range.*\n.*\n.*guarantees\.py., line \d+, in risky"),
        ("token", -1, "index out of range"),
        ("divisor", 0, "ZeroDivisionError"),
        ("large", 2**20, r"result\['large'\] holds integers that overflow int32"),
        ("probability", 1.5, "should be between 0 and 1"),
    ],
)
def test_a_fault_is_pytorchs_own_error_and_the_next_call_works(risky_call, name, value, message):
    call, sound = risky_call
    expected = call(**sound)
    for position in 0, -1:
        faulty = sound[name].copy()
        faulty[position] = value
        with pytest.raises(FAILURES, match=message):
            call(**sound | {name: faulty})
    assert_close(call(**sound), expected, 0, 0)


@slow
def test_a_backward_that_is_not_linear_has_no_jvp():
    def clipped(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return y

    f, x = make_primitive(clipped, backend="inductor"), normal(8)
    with pytest.raises(FAILURES, match="linear"):
        jax.jit(lambda x: jax.jvp(f, (x,), (x,))[1])(x).block_until_ready()


kept = []


@torch.library.custom_op("inductor_test::keeper", mutates_args=())
def keeper(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    if x[0] > 100:
        raise KeyError("too large")
    return x + 1


keeper.register_fake(torch.empty_like)


@slow
def test_a_custom_operator_may_keep_its_operand_or_raise():
    f, x = make_primitive(lambda x: keeper(x * 2).sin(), backend="inductor"), normal(8)
    kept.clear()
    for scale in 1, 2, 3:
        assert_close(f(scale * x), jnp.sin(2 * scale * x + 1))
    assert_close(kept, [2 * x, 4 * x, 6 * x])
    with pytest.raises(FAILURES, match="KeyError: 'too large'"):
        f(x + 100).block_until_ready()
    assert len(kept) == 4
    assert "needs for inductor_test.keeper" in f.explain(x)
