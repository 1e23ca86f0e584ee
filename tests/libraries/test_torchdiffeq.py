"""torchdiffeq's solvers: a fixed grid traces, and an adaptive solver runs eagerly."""

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, require_library, tensor

torchdiffeq = require_library("torchdiffeq")


@pytest.mark.parametrize(
    ("method", "solver", "backend"),
    [
        ("rk4", "odeint", "graph"),
        ("dopri5", "odeint", "auto"),
        ("dopri5", "odeint_adjoint", "auto"),
    ],
)
def test_gradients_are_pytorchs_on_new_data(method, solver, backend):
    class Field(nn.Sequential):
        def forward(self, t, y):
            return super().forward(y) * t.cos()

    field = Field(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)).to(DEVICE)
    times = torch.linspace(0, 1, 4, device=DEVICE)

    def loss(field, start):
        solve = getattr(torchdiffeq, solver)
        return solve(field, start, times, method=method, rtol=1e-4).square().sum()

    f = make_primitive(field, method=loss, backend=backend)
    step = jax.jit(jax.grad(f.apply))
    for seed in range(4):
        start, named = normal(2, 3, seed=seed) * 3**seed, dict(field.named_parameters())
        expected = torch.autograd.grad(loss(field, tensor(start)), [*named.values()])
        assert_close(step(f.params(), start), dict(zip(named, expected, strict=True)))
