"""Plain jit, along an axis that vmap maps."""

import jax
import jax.numpy as jnp
import pytest
from meshes import jax_mlp, loss_of, make_mesh, mlp, put, run_without_gathering

from jaxtorch_prim import make_primitive
from support import assert_close, normal

both_kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def step(apply):
    return jax.value_and_grad(loss_of(apply), (0, 1))


def ensemble(params, count):
    return {n: jnp.stack([x * (1 + i / 4) for i in range(count)]) for n, x in params.items()}


@pytest.mark.parametrize(("kind", "backend"), [("auto", "graph"), ("explicit", "eager")])
@pytest.mark.parametrize("method", ["auto", "sequential", "expand_dims", "broadcast_all"])
def test_every_method_runs_per_shard(method, kind, backend):
    mesh, f = make_mesh(kind=kind), make_primitive(mlp(), vmap_method=method, backend=backend)
    params, x = f.params(), normal(2, 8, 3)
    placed = put(params, mesh), put(x, mesh, None, "x")
    with jax.set_mesh(mesh):
        y = run_without_gathering(jax.vmap(f, 1), placed[1])
        found = run_without_gathering(step(jax.vmap(f.apply, (None, 1))), *placed)
    close(y, jax_mlp(params, x).swapaxes(0, 1))
    close(found, step(jax_mlp)(params, x))


@both_kinds
def test_per_example_gradients(kind):
    mesh, f = make_mesh(kind=kind), make_primitive(mlp())
    params, x = f.params(), normal(8, 3)
    with jax.set_mesh(mesh):
        each = jax.vmap(step(f.apply), (None, 0))
        found = run_without_gathering(each, put(params, mesh), put(x, mesh, "x"))
    close(found, jax.vmap(step(jax_mlp), (None, 0))(params, x))


@both_kinds
@pytest.mark.parametrize("inner", ["vmap", "data_parallel"])
def test_an_ensemble_on_one_mesh_axis_and_its_batch_on_the_other(inner, kind):
    mesh, f = make_mesh((2, 2), kind), make_primitive(mlp(), data_parallel=inner != "vmap")
    params, x = ensemble(f.params(), 4), normal(8, 3)
    member = jax.vmap(f.apply, (None, 0)) if inner == "vmap" else f.apply
    with jax.set_mesh(mesh):
        found = run_without_gathering(
            step(jax.vmap(member, (0, None))), put(params, mesh, "y"), put(x, mesh, "x")
        )
    close(found, step(jax.vmap(jax_mlp, (0, None)))(params, x))


def test_rows_that_are_not_sharded_or_do_not_divide():
    mesh, f = make_mesh(), make_primitive(mlp())
    params, x = f.params(), normal(8, 3)
    mapped = jax.vmap(f.apply, (None, 0))
    close(jax.jit(step(mapped))(*put((params, x), mesh)), step(jax_mlp)(params, x))
    for rows in (0, 6):
        found = jax.jit(step(lambda p, x, n=rows: mapped(p, x[:n])))(params, put(x, mesh, "x"))
        close(found, step(lambda p, x, n=rows: jax_mlp(p, x[:n]))(params, x))


def test_the_older_partitioner():
    mesh, f = make_mesh((2, 2)), make_primitive(mlp())
    params, x = f.params(), normal(8, 3)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        mapped = step(jax.vmap(f.apply, (None, 0)))
        found = run_without_gathering(mapped, put(params, mesh), put(x, mesh, "y"))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    close(found, step(jax_mlp)(params, x))
