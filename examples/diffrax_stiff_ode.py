"""Fits a stiff neural ODE whose vector field is a torch module, with Diffrax's Kvaerno5.

The implicit solver takes the field's Jacobian in forward mode, and the fit differentiates
through the solver in reverse mode. Like most stiff problems, it needs float64.
"""

import diffrax
import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

from jaxtorch_prim import make_primitive

TIMES = (0.5, 1.0)


class Field(nn.Module):
    """Known decay rates that are 10,000 times apart, and a learnt coupling."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.tensor([1.0, 1e4]))
        self.coupling = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, y):
        return self.rates * (self.coupling(y) - y)


def solve(f, params, start, tolerance=1e-4):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, params: f.apply(params, y)),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=TIMES[-1],
        dt0=1e-5,
        y0=start,
        args=params,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
    )


def main(steps=40):
    torch.manual_seed(0)
    f = make_primitive(
        Field().to("cuda" if jax.default_backend() == "gpu" else "cpu", torch.float64)
    )
    start, observed = jnp.array([1.0, 1.0]), jnp.array([[0.8, 0.4], [0.7, 0.35]])
    optimizer = optax.adam(3e-2)

    def loss(params):
        return jnp.mean((solve(f, params, start).ys - observed) ** 2)

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params = f.params()
    state = optimizer.init(params)
    for number in range(steps):
        params, state, value = step(params, state)
        if number % 10 == 0 or number == steps - 1:
            print(f"Step {number}: loss {value:.5f}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
