"""Fits a PyTorch force field to forces, then finds the vibrations of a molecule from it.

The model calls torch.autograd.grad inside forward, as force fields do. Training differentiates
the forces again, in the weights; the vibrations need the energy's Hessian in the positions.
"""

import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn
from tqdm import trange

from jaxtorch_prim import make_primitive

# Three atoms at rest, joined by springs of length 1 and stiffness 1.
TRIANGLE = [[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]]


class ForceField(nn.Module):
    """Ordinary PyTorch, with no thought of JAX."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.4, 1.6, 8))
        self.pair_energy = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, positions):
        positions.requires_grad_(True)
        i, j = torch.triu_indices(len(positions), len(positions), 1, device=positions.device)
        distances = (positions[i] - positions[j]).norm(dim=-1, keepdim=True)
        energy = self.pair_energy(torch.exp(-4 * (distances - self.centres) ** 2)).sum()
        (slope,) = torch.autograd.grad(energy, positions, create_graph=True)
        return {"energy": energy, "forces": -slope}


def spring_energy(positions):
    lengths = jnp.linalg.norm(positions - jnp.roll(positions, 1, axis=0), axis=-1)
    return 0.5 * ((lengths - 1) ** 2).sum()


def main(steps=300):
    """Returns the three highest squared frequencies: the model's, and the true ones."""
    torch.manual_seed(0)
    f = make_primitive(ForceField().to("cuda" if jax.default_backend() == "gpu" else "cpu"))
    rest, optimizer = jnp.array(TRIANGLE), optax.adam(optax.cosine_decay_schedule(3e-2, steps))

    def loss(params, key):
        shaken = rest + 0.1 * jax.random.normal(key, (32, *rest.shape))
        predicted = jax.vmap(f.apply, (None, 0))(params, shaken)["forces"]
        return ((predicted + jax.vmap(jax.grad(spring_energy))(shaken)) ** 2).mean()

    @jax.jit
    def step(params, state, key):
        value, grads = jax.value_and_grad(loss)(params, key)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params = f.params()
    state = optimizer.init(params)
    for number in (bar := trange(steps)):
        params, state, value = step(params, state, jax.random.key(number))
        bar.set_postfix(loss=f"{value:.2e}", refresh=False)

    def squared_frequencies(energy):
        hessian = jax.jit(jax.hessian(energy))(rest)
        return jnp.linalg.eigvalsh(hessian.reshape(rest.size, rest.size))[-3:]

    learnt = squared_frequencies(lambda positions: f.apply(params, positions)["energy"])
    true = squared_frequencies(spring_energy)
    print(
        f"Squared frequencies of the model:   {learnt}\nSquared frequencies of the springs: {true}"
    )
    return learnt, true


if __name__ == "__main__":
    main()
