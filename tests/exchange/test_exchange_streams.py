"""Ordering and lifetimes between the two frameworks' streams."""

import weakref

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim.exchange import lifetimes
from jaxtorch_prim.exchange.arrays import to_jax, to_torch
from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function

SLEEP_CYCLES = 10**7


class Fences:
    placed = 0
    passed = False

    def __call__(self):
        self.placed += 1
        return lambda: self.passed


def lend(fences):
    owner = torch.ones(64)
    return lifetimes.lend(owner, fences), weakref.ref(owner.untyped_storage())


def test_a_loan_ends_after_its_last_view_and_then_its_fence():
    fences = Fences()
    alias, memory = lend(fences)
    view = alias.detach()[1:]
    del alias
    lifetimes.release_finished()
    assert fences.placed == 0

    del view
    to_torch([])
    to_torch([])
    assert fences.placed == 1
    assert memory() is not None

    fences.passed = True
    to_jax([])
    assert memory() is None


def test_a_loan_to_jax_lasts_as_long_as_the_array():
    fences = Fences()
    fences.passed = True
    loans = [lend(fences) for _ in range(3)]
    arrays = [jax.dlpack.from_dlpack(alias, copy=False) for alias, _ in loans]
    memories = [memory for _, memory in loans]
    del loans
    lifetimes.release_finished()
    assert fences.placed == 0

    del arrays
    lifetimes.release_finished()
    assert fences.placed == 1
    assert [memory() for memory in memories] == [None] * 3


def test_a_jax_fence_can_be_placed_while_tracing():
    fences = []
    place_fence = lifetimes.fences_on_jax_device("cpu", 0)
    jax.make_jaxpr(lambda: fences.append(place_fence()))()
    fences[0].__self__.block_until_ready()
    assert fences[0]()


@jax.jit
def slowly(x):
    """Returns `x`, read only after some milliseconds of other work."""
    busy = jax.lax.fori_loop(0, 8, lambda _, y: jnp.tanh(y @ y), jnp.full((2048, 2048), x[0]))
    return jnp.where(busy[0, 0] > 2, 0, x)


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side stream" else None
    with torch.cuda.stream(chosen):
        yield


@pytest.mark.gpu
def test_torch_waits_for_jax_and_jax_does_not_reuse_the_memory(stream):
    copies = []
    for n in range(100):
        tensor = to_torch(slowly(jnp.full(2**20, float(n))))
        torch.cuda._sleep(SLEEP_CYCLES)
        copies.append(tensor.clone())
        del tensor
        jnp.full(2**20, -1.0)
    assert all((copy == n).all() for n, copy in enumerate(copies))


@pytest.mark.gpu
def test_jax_waits_for_torch_and_torch_does_not_reuse_the_memory(stream):
    results = []
    for n in range(100):
        torch.cuda._sleep(SLEEP_CYCLES)
        results.append(slowly(to_jax(torch.full((2**20,), float(n), device="cuda"))))
        torch.full((2**20,), -1.0, device="cuda")
    assert all((result == n).all() for n, result in enumerate(results))


@pytest.mark.gpu
def test_an_input_can_be_overwritten_right_after_a_call(stream):
    function = make_torch_function(slowly)
    x = torch.zeros(2**20, device="cuda")
    results = []
    for _ in range(100):
        results.append(function(x))
        x += 1
    assert all((result == n).all() for n, result in enumerate(results))


@pytest.mark.gpu
def test_pinned_memory_is_shared_as_cpu_memory():
    tensor = torch.arange(64.0).pin_memory()
    array = to_jax(tensor, copy=False)
    assert array.device.platform == "cpu"
    assert array.tolist() == tensor.tolist()

    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    assert to_torch(jax.device_put(jnp.arange(64.0), host)).tolist() == tensor.tolist()
