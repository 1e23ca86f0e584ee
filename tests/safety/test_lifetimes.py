"""A program lives while an executable or a pending call needs it, and no longer."""

import gc
import threading
import time
import warnings
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from hazards import at_call_time, finish
from isolation import isolated

from jaxtorch_prim import _native, make_primitive
from support import DEVICE, assert_close, normal, tensor


def scan(f, x):
    return jax.lax.scan(lambda x, _: (f(x), None), x, length=2)


USES = {
    "direct": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "grad": lambda f, x: jax.grad(lambda p: f.apply(p, x).sum())(f.params()),
    "jit of grad": lambda f, x: jax.jit(jax.grad(lambda x: f(x).sum()))(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,)),
    "jit of scan": lambda f, x: jax.jit(lambda x: scan(f, x))(x),
    "eval": lambda f, x: f.eval()(x),
}


def eventually(holds):
    """XLA lets go on its own threads, and each thing freed can leave another to collect."""
    for _ in range(10):
        gc.collect()
        if holds():
            return True
        time.sleep(0.02)
    return False


@pytest.mark.parametrize("use", USES)
@isolated
def test_a_dropped_module_is_freed(backend, use):
    module = torch.nn.Linear(3, 3, device=DEVICE)
    references = weakref.ref(module), weakref.ref(module.weight)
    targets = _native.target_count()
    finish(USES[use], make_primitive(module, backend=backend), normal(2, 3))
    del module
    assert eventually(lambda: all(reference() is None for reference in references))
    assert _native.target_count() <= targets


@isolated
def test_clearing_jaxs_caches_frees_a_module_that_ran_in_a_bare_scan(backend):
    module = torch.nn.Linear(3, 3, device=DEVICE)
    reference = weakref.ref(module.weight)
    finish(scan, make_primitive(module, backend=backend), normal(2, 3))
    del module
    # Outside jit, JAX keeps a loop's executable in a bounded cache of its own.
    jax.clear_caches()
    assert eventually(lambda: reference() is None)


@isolated
def test_an_executable_outlives_its_wrapper(backend):
    module, x = torch.nn.Linear(3, 3, device=DEVICE), normal(2, 3)
    expected, reference = module(tensor(x)).detach(), weakref.ref(module.weight)
    lowered = jax.jit(make_primitive(module, backend=backend)).lower(x)
    del module
    gc.collect()
    compiled = lowered.compile()
    del lowered
    jax.clear_caches()
    gc.collect()
    assert_close(compiled(x), expected)
    del compiled
    assert eventually(lambda: reference() is None)


@isolated
def test_a_jaxpr_and_a_pullback_outlive_their_wrapper(backend):
    x = normal(3)
    jaxpr = jax.make_jaxpr(make_primitive(torch.sin, backend=backend))(x)
    _, pullback = jax.vjp(make_primitive(torch.sin, backend=backend), x)
    gc.collect()
    gradient = jax.grad(lambda x: jax.extend.core.jaxpr_as_fun(jaxpr)(x)[0].sum())(x)
    assert_close(gradient, jnp.cos(x))
    assert_close(pullback(jnp.ones(3))[0], jnp.cos(x))


@isolated
def test_queued_calls_outlive_their_wrapper_and_executable(backend):
    gate = threading.Event()
    op = at_call_time(lambda x: gate.wait(2) * 0 + x)
    blocker = make_primitive(op, backend=backend)
    f = jax.jit(make_primitive(lambda x: x + 1, backend=backend))
    x = jnp.eye(256)
    finish(f, x)
    result = jax.jit(lambda x: blocker(x @ x))(x)
    for _ in range(10):
        result = f(result)
    del f
    jax.clear_caches()
    gc.collect()
    gate.set()
    assert_close(result, x + 10)


@isolated
def test_one_wrapper_keeps_a_bounded_number_of_programs():
    class Setting:
        pass

    f, x = make_primitive(lambda x, setting: x + 1), normal(2)
    first = Setting()
    reference = weakref.ref(first)
    finish(f, x, first)
    del first
    with warnings.catch_warnings(action="ignore"):
        for _ in range(260):
            finish(f, x, Setting())
    assert eventually(lambda: reference() is None)
