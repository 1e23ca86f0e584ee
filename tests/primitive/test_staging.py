"""What JAX's programs look like with the primitive in them."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.extend.core import Primitive
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal


def test_each_function_has_its_own_named_primitive(backend):
    f, g = (make_primitive(torch.sin, backend=backend, name=name) for name in (None, "wave"))
    assert isinstance(f.primitive, Primitive)
    assert (f.primitive.name, g.primitive.name) == ("torch_sin", "torch_wave")
    assert [e.primitive for e in jax.make_jaxpr(f)(normal(3)).eqns] == [f.primitive]
    derived = jax.make_jaxpr(jax.vmap(jax.grad(f)))(normal(3))
    assert [e.primitive for e in derived.eqns].count(f.primitive) == 2


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_lowers_to_one_named_custom_call_without_the_weights(platform, backend):
    f = make_primitive(nn.Linear(64, 64).to(DEVICE), backend=backend, name="projection")
    text = jax.jit(f).trace(normal(64)).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.custom_call @jaxtorch_prim_call") == 1
    assert "projection" in text
    assert "64x64" not in text and "callback" not in text


def test_unused_results_and_calls_are_dropped(backend):
    f, x = make_primitive(lambda x: (x.sin(), torch.outer(x, x)), backend=backend), normal(7)
    first = jax.jit(lambda x: f(x)[0])
    assert "7x7" not in first.lower(x).as_text()
    assert_close(first(x), jnp.sin(x))
    assert_close(jax.jit(lambda x: f(x)[1])(x), jnp.outer(x, x))
    assert "custom_call" not in jax.jit(lambda x: (f(x), x)[1]).lower(x).as_text()


def test_control_flow(backend):
    def run(f, x):
        x = jax.lax.cond(x[0] > 0, f, lambda x: 2 * f(x), x)
        return jax.lax.fori_loop(0, 3, lambda _, x: f(x), x).sum()

    f, xs = make_primitive(torch.sin, backend=backend), jnp.array([[1.0, 2.0], [-1.0, 0.5]])
    found, expected = (jax.vmap(jax.grad(lambda x, g=g: run(g, x)))(xs) for g in (f, jnp.sin))
    assert_close(found, expected)


def test_works_with_jit_disabled(backend):
    with jax.disable_jit():
        assert_close(jax.grad(make_primitive(torch.sin, backend=backend))(1.0), jnp.cos(1.0))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_replicated_weights(check_vma, backend):
    def gradient(apply):
        sharded = jax.shard_map(
            lambda p, x: jax.lax.psum((apply(p, x) ** 2).sum(), "rows"),
            mesh=Mesh(jax.devices(), ("rows",)),
            in_specs=(P(), P("rows")),
            out_specs=P(),
            check_vma=check_vma,
        )
        return jax.value_and_grad(sharded, (0, 1))

    f = make_primitive(nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(DEVICE), backend=backend)
    args = f.params(), normal(2 * jax.device_count(), 3)
    expected = jax.jit(gradient(lambda p, x: jnp.tanh(x @ p["0.weight"].T + p["0.bias"])))(*args)
    assert_close(jax.jit(gradient(f.apply))(*args), expected)
