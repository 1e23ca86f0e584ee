"""Once a call, once an element under vmap, and once a shard: never once a replica."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from meshes import make_mesh, put

from jaxtorch_prim import make_primitive
from support import assert_close

X = np.arange(8, dtype=np.float32)
both_kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])


def logged(**options):
    log = []

    def record(x):
        log.append(x.tolist())
        return -x, x > 3

    def shapes(x):
        return x, jax.ShapeDtypeStruct(x.shape, bool)

    return make_primitive(record, has_side_effect=True, out_shapes=shapes, **options), log


def check(results):
    assert_close(results, (-X, X > 3))
    for shard in results[0].addressable_shards:
        assert np.signbit(shard.data).all()
    jax.effects_barrier()


@pytest.mark.parametrize(("kind", "names"), [("auto", "x"), ("auto", None), ("explicit", None)])
def test_once_a_call(kind, names):
    f, log = logged()
    check(jax.jit(f)(put(X, make_mesh(kind=kind), names)))
    assert log == [X.tolist()]


@both_kinds
@pytest.mark.parametrize(("names", "shards"), [(("x", "y"), 4), ("y", 2), (None, 1)])
def test_once_a_shard(names, shards, kind):
    f, log = logged(data_parallel=True)
    check(jax.jit(f)(put(X, make_mesh((2, 2), kind), names)))
    assert sorted(log) == X.reshape(shards, -1).tolist()


@both_kinds
@pytest.mark.parametrize("names", [("x", "y"), "x", None])
def test_once_an_element(names, kind):
    f, log = logged()
    check(jax.jit(jax.vmap(f))(put(X, make_mesh((2, 2), kind), names)))
    assert sorted(log) == X.tolist()


@pytest.mark.parametrize(("manual", "calls"), [({"x", "y"}, 2), ({"x"}, 1)])
def test_once_an_instance_of_shard_map(manual, calls):
    (f, log), rows, mesh = logged(), jax.P("x"), make_mesh((2, 2))
    per_shard = jax.shard_map(f, mesh=mesh, in_specs=rows, out_specs=rows, axis_names=manual)
    check(jax.jit(per_shard)(put(X, mesh, "x")))
    assert sorted(log) == sorted(X.reshape(2, -1).tolist() * calls)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_a_call_without_results_in_a_loop_is_kept(data_parallel):
    log = []
    f = make_primitive(
        lambda x: log.extend(x.tolist()),
        has_side_effect=True,
        out_shapes=(),
        data_parallel=data_parallel,
    )

    def twice(x, _):
        f(x), f(x)
        return x + 8, None

    jax.jit(lambda x: jax.lax.scan(twice, x, length=2)[0])(put(X, make_mesh((2, 2)), "x"))
    jax.effects_barrier()
    assert sorted(log) == sorted([*range(16)] * 2)


def test_a_call_without_operands_runs_once():
    log = []
    f = make_primitive(lambda: log.append(1), has_side_effect=True, out_shapes=())
    jax.jit(lambda x: (f(), x + 1)[1])(put(X, make_mesh(), "x"))
    jax.effects_barrier()
    assert log == [1]


def test_shards_draw_different_numbers():
    f = make_primitive(
        torch.rand_like, has_side_effect=True, out_shapes=lambda x: x, data_parallel=True
    )
    noise = jax.jit(f)(put(X, make_mesh(), "x"), rng=jax.random.key(0))
    assert len(jnp.unique(np.asarray(noise))) == 8


def test_buffers_that_nothing_would_watch_are_refused():
    options = {"has_side_effect": True, "out_shapes": lambda x: x, "data_parallel": True}
    f = make_primitive(torch.nn.BatchNorm1d(1), **options)
    with pytest.raises(RuntimeError, match="refuses buffer updates"):
        f.apply_stateful(f.params(), f.buffers(), X[:, None])
