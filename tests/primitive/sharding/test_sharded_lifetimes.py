"""The programs of shards live as long as the executable that calls them, and no longer."""

import gc
import time
import weakref

import jax
import pytest
from meshes import make_mesh, mlp, put

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


def is_freed(reference):
    """XLA lets go on its own threads, and each thing freed can leave another to collect."""
    for _ in range(10):
        gc.collect()
        if reference() is None:
            return True
        time.sleep(0.02)
    return False


USES = {
    "direct": lambda f, x: f(x),
    "jit of grad": lambda f, x: jax.jit(jax.grad(lambda x: f(x).sum()))(x),
    "random": lambda f, x: f(x, rng=jax.random.key(0)),
}


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("use", USES)
def test_a_dropped_module_is_freed(use, kind):
    module, mesh = mlp(), make_mesh((2, 2), kind)
    reference = weakref.ref(module[0].weight)
    with jax.set_mesh(mesh):
        x = put(normal(8, 3), mesh, "x")
        USES[use](make_primitive(module, data_parallel=True), x).block_until_ready()
    del module
    assert is_freed(reference)


def test_a_lowering_outlives_its_wrapper():
    module, x = mlp(), put(normal(8, 3), make_mesh((2, 2)), "x")
    expected, reference = module(tensor(x)).detach(), weakref.ref(module[0].weight)
    lowered = jax.jit(make_primitive(module, data_parallel=True)).lower(x)
    del module
    gc.collect()
    compiled = lowered.compile()
    del lowered
    jax.clear_caches()
    gc.collect()
    assert_close(compiled(x), expected)
    del compiled
    assert is_freed(reference)


@pytest.mark.parametrize("backend", ["graph", "xla"])
def test_the_same_code_on_other_weights_is_another_program(backend):
    x = put(normal(8, 3), make_mesh(), "x")
    modules = mlp(), mlp()
    first, second = (make_primitive(m, data_parallel=True, backend=backend) for m in modules)
    assert_close(jax.jit(lambda x: (first(x), second(x)))(x), tuple(m(tensor(x)) for m in modules))
