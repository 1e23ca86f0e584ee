"""Shards draw different numbers, and a backward pass sees its forward pass's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from meshes import make_mesh, put, run_without_gathering

from jaxtorch_prim import make_primitive
from support import assert_close

KEY = jax.random.key(0)
ONES = np.ones((8, 32), np.float32)


def noisy(**options):
    """On ones, the result is the noise, and so is the gradient of its sum."""
    return make_primitive(lambda x: x * torch.rand_like(x), **options)


def distinct_rows(array):
    return len(np.unique(np.asarray(array).reshape(-1, array.shape[-1]), axis=0))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(("shape", "names"), [((4,), "x"), ((2, 2), "y"), ((4,), None)])
def test_the_numbers_differ_by_row_and_do_not_depend_on_sharding(shape, names, kind, backend):
    mesh, f = make_mesh(shape, kind), noisy(data_parallel=True, backend=backend)

    def noise_and_gradient(x, key):
        y, pullback = jax.vjp(lambda x: f(x, rng=key), x)
        return y, pullback(x)[0]

    with jax.set_mesh(mesh):
        noise, gradient = run_without_gathering(
            noise_and_gradient, put(ONES, mesh, names), put(KEY, mesh)
        )
    assert distinct_rows(noise) == 8
    assert_close(gradient, noise)
    assert_close(noise, f(ONES, rng=KEY))
    assert distinct_rows(np.stack([noise, f(ONES, rng=jax.random.key(1))])) == 16


@pytest.mark.parametrize(("forward", "backward"), [("x", None), (None, "x"), ("x", ("y", "x"))])
def test_passes_that_are_partitioned_differently_agree(forward, backward, backend):
    mesh, f = make_mesh((2, 2)), noisy(data_parallel=True, backend=backend)
    noise, pullback = jax.vjp(lambda x: f(x, rng=KEY), put(ONES, mesh, forward))
    assert_close(pullback(put(ONES, mesh, backward))[0], noise)


def test_a_forward_pass_on_one_device_agrees_with_a_backward_pass_on_four(backend):
    f = noisy(data_parallel=True, backend=backend)
    noise, pullback = jax.vjp(lambda x: f(x, rng=KEY), jnp.asarray(ONES))
    assert_close(pullback(put(ONES, make_mesh(), "x"))[0], noise)


def test_forward_mode_and_rematerialisation_see_the_same_numbers():
    f, x = noisy(data_parallel=True), put(ONES, make_mesh(), "x")
    noise, tangent = run_without_gathering(
        lambda x: jax.jvp(lambda x: f(x, rng=KEY), (x,), (x,)), x
    )
    gradient = run_without_gathering(jax.grad(jax.checkpoint(lambda x: f(x, rng=KEY).sum())), x)
    assert_close((tangent, gradient), (noise, noise))


def test_explain_shows_the_call_for_a_shard():
    x = put(ONES, make_mesh(kind="explicit"), "x")
    assert "tensor<2x32xf32>" in noisy(data_parallel=True).explain(x, rng=KEY)


def test_mapped_keys_give_the_numbers_of_one_device(backend):
    mesh, f, keys = make_mesh(), noisy(backend=backend), jax.random.split(KEY, 8)
    mapped = jax.vmap(lambda x, key: f(x, rng=key))
    assert_close(run_without_gathering(mapped, *put((ONES, keys), mesh, "x")), mapped(ONES, keys))


def test_without_the_promise_replicas_agree_with_one_device():
    f = noisy()
    assert_close(jax.jit(f)(put(ONES, make_mesh(), "x"), rng=KEY), f(ONES, rng=KEY))


@pytest.mark.parametrize("data_parallel", [False, True])
def test_under_shard_map_and_pmap_one_key_is_varied_only_by_the_promise(data_parallel):
    f, rows = noisy(data_parallel=data_parallel), jax.P("x")
    per_shard = jax.shard_map(
        lambda x: f(x, rng=KEY), mesh=make_mesh((2, 2)), in_specs=rows, out_specs=rows
    )
    noise, pullback = jax.vjp(jax.jit(per_shard), ONES)
    assert distinct_rows(noise) == (8 if data_parallel else 4)
    assert_close(pullback(ONES)[0], noise)
    # The two devices that hold each shard agree.
    assert distinct_rows(np.stack([s.data for s in noise.addressable_shards])) == distinct_rows(
        noise
    )
    mapped = jax.pmap(lambda x: f(x, rng=KEY))(ONES.reshape(4, 2, -1))
    assert distinct_rows(mapped) == (8 if data_parallel else 2)
