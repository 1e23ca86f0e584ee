"""A hook on a parameter sees that parameter's whole gradient, as in PyTorch."""

import jax
import jax.numpy as jnp
import pytest
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


@pytest.fixture
def clipped():
    module = nn.Linear(3, 1, device=DEVICE)
    module.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return module


def torch_gradients(module, x):
    module.zero_grad()
    module(tensor(x)).sum().backward()
    return {name: weight.grad for name, weight in module.named_parameters()}


def test_it_clips_the_sum_over_mapped_rows(clipped, any_backend, jit):
    f, x = make_primitive(clipped, backend=any_backend), 2 * normal(8, 3)
    gradient = jax.grad(lambda params: jax.vmap(f.apply, (None, 0))(params, x).sum())
    assert_close(jit(gradient)(f.params()), torch_gradients(clipped, x))


def test_it_clips_each_per_example_gradient(clipped, any_backend):
    f, x = make_primitive(clipped, backend=any_backend), 2 * normal(8, 3)
    each = jax.vmap(jax.grad(lambda params, row: f.apply(params, row).sum()), (None, 0))
    assert_close(jax.jit(each)(f.params(), x)["weight"], jnp.clip(x, -1, 1)[:, None])


def test_it_clips_the_sum_over_shards(clipped):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    f, x = make_primitive(clipped, data_parallel=True), 2 * normal(4 * mesh.size, 3)
    rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    gradient = jax.jit(jax.grad(lambda params, x: f.apply(params, x).sum()))
    assert_close(gradient(f.params(), rows), torch_gradients(clipped, x))


def in_two_calls(f, params, x):
    return f.apply(params, x[:4]).sum() + f.eval().apply(dict(params), x[4:]).sum()


def in_a_scan(f, params, x):
    steps = jax.lax.scan(lambda _, row: (None, f.apply(params, row)), None, x[1:])[1]
    return steps.sum() + jax.checkpoint(lambda row: f.apply(params, row))(x[0]).sum()


@pytest.mark.parametrize("loss", [in_two_calls, in_a_scan])
@pytest.mark.parametrize(
    "gradient", [jax.grad, lambda g: jax.jit(jax.grad(g)), lambda g: jax.grad(jax.jit(g))]
)
def test_it_clips_the_sum_over_calls(loss, gradient, clipped):
    f, x = make_primitive(clipped), 2 * normal(8, 3)
    with jax.checking_leaks():
        found = gradient(lambda params, x: loss(f, params, x))(f.params(), x)
    assert_close(found, torch_gradients(clipped, x))


def test_it_reads_the_weights_of_its_call(any_backend):
    module, x = nn.Linear(3, 1, device=DEVICE), normal(3)
    module.weight.register_hook(lambda gradient: gradient + module.bias.detach())
    f = make_primitive(module, backend=any_backend)
    params = f.params() | {"bias": jnp.full(1, 5.0)}
    gradients = jax.jit(jax.grad(lambda params: f.apply(params, x).sum()))(params)
    assert_close(gradients, {"weight": x[None] + 5, "bias": jnp.ones(1)})
