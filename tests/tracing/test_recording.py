"""What recording, pruning and vectorising a graph must preserve."""

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


@pytest.mark.parametrize("view", [lambda t: t[0], lambda t: t.view(-1), lambda t: t.data])
def test_a_write_through_a_view_of_a_captured_tensor_is_refused(backend, view):
    captured = torch.zeros(2, 2, device=DEVICE)

    def count(x):
        view(captured).add_(1)
        return x + captured

    with pytest.raises(RuntimeError, match="captured"):
        jax.block_until_ready(make_primitive(count, backend=backend)(jnp.ones((2, 2))))
    assert not captured.any()


def fills_a_constant(x):
    out = torch.zeros(4, 3, device=x.device)
    out[1] = x[0].sin()
    out[2:] += x[1:] * out[1].clone()
    return out.t()


def writes_through_a_view(x):
    y = x.exp().clone()
    before = y.sum()
    y.t()[1].mul_(x[0])
    return y * before


def changes_a_constant_between_uses(x):
    scale = torch.ones(3, device=x.device)
    first = x + scale
    scale += 1
    return first + x.sin() * scale


def seeds_torch_twice(x):
    torch.manual_seed(3)
    first, second = torch.rand(3), torch.rand(3)
    torch.manual_seed(3)
    return x * first.to(x.device) + x.cos() * (second + torch.rand(3)).to(x.device)


@pytest.mark.parametrize("transform", ["plain", "vmap of grad", "grad of vmap"])
@pytest.mark.parametrize(
    "function",
    [fills_a_constant, writes_through_a_view, changes_a_constant_between_uses, seeds_torch_twice],
)
def test_in_place_code_matches_torch(function, transform):
    f, rows = make_primitive(function), normal(5, 3, 3)
    leaf = tensor(rows, requires_grad=True)
    values = torch.stack([function(row) for row in leaf])
    (gradient,) = torch.autograd.grad(values.square().sum(), leaf)
    if DEVICE.type == "cpu":
        assert "Backend: graph" in f.explain(rows[0])
    if transform == "plain":
        assert_close(jax.vmap(f)(rows), values)
    elif transform == "vmap of grad":
        found = jax.vmap(jax.grad(lambda x: (f(x) ** 2).sum()))(rows)
        assert_close(found, gradient, rtol=1e-4, atol=1e-5)
    else:
        found = jax.grad(lambda xs: (jax.vmap(f)(xs) ** 2).sum())(rows)
        assert_close(found, gradient, rtol=1e-4, atol=1e-5)


def test_operands_at_the_same_address_are_read_afresh():
    f = make_primitive(lambda x, y: x * 2 + y, backend="graph")
    loop = jax.jit(lambda x, y: jax.lax.fori_loop(0, 7, lambda _, x: f(x, y), x))
    for seed in range(5):
        x, y = normal(4, seed=seed), normal(4, seed=seed + 10)
        assert_close(loop(x, y), 128 * x + 127 * y, atol=1e-4)


def test_a_constant_whose_zeros_change_sign_is_recorded_again():
    def divide(x):
        zeros = torch.zeros(3, device=x.device)
        before = x / zeros
        zeros.neg_()
        return before, x / zeros

    before, after = make_primitive(divide, backend="graph")(jnp.ones(3))
    assert (before == jnp.inf).all() and (after == -jnp.inf).all()
