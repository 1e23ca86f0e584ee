"""Derivatives that torch's own modes get right, and a derivative of its backward pass may not."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch._higher_order_ops import scan, while_loop

from jaxtorch_prim import make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_forward_mode_through_a_sparse_tensor_is_refused(backend, jit):
    index = torch.tensor([[0, 1], [1, 0]], device=DEVICE)
    f = make_primitive(
        lambda v: (torch.sparse_coo_tensor(index, v, (2, 2)).to_dense() ** 2).sum(1),
        backend=backend,
    )
    v = jnp.array([2.0, 3.0])
    assert_close(jit(jax.jacrev(f))(v), jnp.diag(2 * v))
    assert_close(jit(jax.jacfwd(f))(v), jnp.diag(2 * v))  # Reverse mode computes this one.
    with pytest.raises(AT_ANY_TIME, match="no forward-mode derivative"):
        jax.block_until_ready(jit(lambda v: jax.jvp(f, (v,), (v,)))(v))


NORMS = {
    "std": torch.std,
    "std along an axis": lambda x: x.std(-1),
    "std_mean": lambda x: sum(torch.std_mean(x, 0, keepdim=True)),
    "norm": lambda x: torch.linalg.norm(x.flatten(), 3.5),
    "norm along an axis": lambda x: x.norm(dim=1),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_the_slope_of_a_norm_at_zero_and_elsewhere(norm, any_backend, jit):
    f, direction = make_primitive(norm, backend=any_backend), normal(2, 3, seed=1)
    slope = jit(lambda x: jax.jvp(f, (x,), (direction,))[1])
    for x in (jnp.zeros((2, 3)), normal(2, 3)):
        jacobian = torch.autograd.functional.jacobian(norm, tensor(x))
        assert_close(slope(x), (jacobian * tensor(direction)).sum((-2, -1)))


def with_cond(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).sum()


def with_scan(x):
    return scan(lambda total, row: (total * row, total + row), torch.ones_like(x[0]), x)[1].sum()


def with_while_loop(x):
    start = torch.zeros((), dtype=torch.int64), x
    return while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.sin()), start)[1].sum()


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (with_cond, lambda x: jnp.where(x.sum() > 0, jnp.sin(x), jnp.cos(x)).sum()),
        (with_scan, lambda x: (1 + x[0] + x[0] + x[1] + x[0] * x[1] + x[2]).sum()),
        (with_while_loop, lambda x: jnp.sin(jnp.sin(jnp.sin(x))).sum()),
    ],
)
def test_torchs_control_flow_operators(function, reference, backend, jit):
    step = jit(jax.value_and_grad(make_primitive(function, backend=backend)))
    for x in (normal(3, 2), -normal(3, 2)):
        assert_close(step(x), jax.value_and_grad(reference)(x))


def test_a_view_that_was_taken_under_no_grad(any_backend, jit):
    def function(x):
        with torch.no_grad():
            flat = x.view(-1)
        return x.sin(), flat

    f, x = make_primitive(function, backend=any_backend), normal(2, 2)
    assert_close(jit(jax.grad(lambda x: sum(y.sum() for y in f(x))))(x), jnp.cos(x))


def test_custom_root_with_a_jacobian_in_its_solver(any_backend, jit):
    residual = make_primitive(lambda x, a: x**3 - a, backend=any_backend)

    def root(a):
        return jax.lax.custom_root(
            lambda x: residual(x, a),
            jnp.ones(2),
            lambda g, x: jnp.cbrt(a),
            lambda g, y: jnp.linalg.solve(jax.jacobian(g)(y), y),
        ).sum()

    assert_close(jit(jax.grad(root))(jnp.array([8.0, 27])), jnp.array([1 / 12, 1 / 27]))


def test_a_first_gradient_inside_inference_mode_and_autocast(any_backend, jit):
    layer, x = torch.nn.Linear(3, 2, device=DEVICE), normal(4, 3)
    f = make_primitive(layer, backend=any_backend)
    with torch.inference_mode(), torch.autocast(DEVICE.type):
        found = jit(jax.grad(lambda params: f.apply(params, x).sum()))(f.params())
        jax.block_until_ready(found)
    layer(tensor(x)).sum().backward()
    assert_close(found, {name: weight.grad for name, weight in layer.named_parameters()})
