"""Trains a torch controller through a simulator written in JAX.

The network chooses the torques that swing a pendulum to a target angle and leave it at rest.
Its gradients come back through every step of the simulation.
"""

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function

STEPS = 20


@make_torch_function
def simulate(torques, *, dt):
    """The final state of pendulums that start hanging still. `torques` is (batch, steps)."""

    def advance(state, torque):
        acceleration = torque - jnp.sin(state["angle"]) - 0.1 * state["speed"]
        speed = state["speed"] + dt * acceleration
        return {"angle": state["angle"] + dt * speed, "speed": speed}, None

    still = jnp.zeros(len(torques))
    return jax.lax.scan(advance, {"angle": still, "speed": still}, torques.T)[0]


def main():
    torch.manual_seed(0)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    controller = torch.nn.Sequential(
        torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, STEPS)
    ).to(device)
    optimizer = torch.optim.Adam(controller.parameters(), lr=1e-2)

    for step in range(301):
        target = torch.empty(64, device=device).uniform_(-2, 2)
        final = simulate(controller(target[:, None]), dt=0.1)
        loss = ((final["angle"] - target) ** 2 + final["speed"] ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
