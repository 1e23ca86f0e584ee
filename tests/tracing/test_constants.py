"""A trace computes with captured tensors and buffers, where the code asks for their values."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from jaxtorch_prim.tracing import known_values, value_reads
from support import DEVICE, assert_close, normal, tensor


class OnAGrid(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("grid", torch.tensor([0.0, 0.25, 1, 1.5], device=DEVICE))

    def forward(self, x):
        return self.function(self.grid, x)


def steps(grid, x):
    for step in grid.diff().tolist():
        x = x + step * x.sin()
    return x


def overwritten(grid, x):
    scale = grid.clone()
    first = scale[1].item()
    scale[:2].add_(1)
    return x * first + scale[1].item()


def assigned(grid, x):
    y = torch.zeros(4, 4, device=x.device)
    y[grid > 0.5] = x[:2]
    return y * int(grid.max() * 2)


USES = [
    steps,
    overwritten,
    assigned,
    lambda grid, x: x[grid > 0.1] ** 2,
    lambda grid, x: x[:, grid != 1].sin(),
    lambda grid, x: x[grid[:, None] > grid].exp(),
    lambda grid, x: x.masked_select(grid > 0.5).exp(),
    lambda grid, x: x[grid.long().unique()].repeat_interleave(grid[2:].long() + 1, 0),
    lambda grid, x: x.exp() if (grid.diff() > 0).all() else x,
]


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("use", USES)
def test_values_gradients_and_rows(use, backend):
    module, x = OnAGrid(use), normal(2, 4, 4)
    f = make_primitive(module, backend=backend)
    leaf = tensor(x, requires_grad=True)
    losses = torch.stack([module(row).square().sum() for row in leaf])
    found = jax.jit(jax.vmap(jax.value_and_grad(lambda x: (f(x) ** 2).sum())))(x)
    assert_close(found, (losses, torch.autograd.grad(losses.sum(), leaf)[0]), 1e-4, 1e-5)


@pytest.mark.parametrize("change", [lambda grid: grid.mul_(2), lambda grid: grid.data.mul_(2)])
def test_a_change_to_the_constant_is_seen(change):
    module, x = OnAGrid(steps), normal(3)
    module.grid[0] = -0.5
    f = make_primitive(module)
    f(x).block_until_ready()
    change(module.grid)
    assert_close(f(x), module(tensor(x)))


def test_a_buffer_that_is_passed_is_no_constant():
    f, x, grid = make_primitive(OnAGrid(steps)), normal(3), jnp.array([0.0, 1, 3, 4])
    found, _ = jax.jit(f.apply_stateful)({}, {"grid": grid}, x)
    assert_close(found, steps(tensor(grid), tensor(x)))


def test_memory_that_an_operand_was_written_to_is_no_constant():
    def mixed(grid, x):
        scale = grid.clone()
        scale[:1].copy_(x[:1])
        return x * scale.sum().item()

    module, x = OnAGrid(mixed), normal(3)
    assert_close(jax.jit(make_primitive(module))(x), module(tensor(x)))


def test_large_constants_and_long_loops_are_left_to_the_eager_backend(monkeypatch):
    module, x = OnAGrid(lambda grid, x: steps(grid, steps(grid, x))), normal(3)
    monkeypatch.setattr(value_reads, "MOST_NODES", 10)
    assert "Backend: eager" in make_primitive(module).explain(x)
    assert_close(make_primitive(module, backend="graph")(x), module(tensor(x)))
    monkeypatch.setattr(known_values, "MOST_BYTES", 8)
    with pytest.raises(errors.TracingError, match="depends on values"):
        make_primitive(module, backend="graph")(x)
