"""Runs molecular dynamics of an argon cluster under `lax.scan`, with a potential from TorchANI.

The potential builds a neighbour list whose length changes as the atoms move, so it runs eagerly.
Its forces come from `jax.grad`. Units are angstroms, hartrees and atomic mass units.
"""

import jax
import jax.numpy as jnp
import torch
from torchani.potentials import LennardJones

from jaxtorch_prim import make_primitive

ARGON, MASS = 18, 39.948
# In these units, about 10 femtoseconds.
TIME_STEP = 5.0


def argon_potential():
    return LennardJones(("Ar",), eps=(3.8e-4,), sigma=(3.4,), cutoff=8.0)


def energy_of(potential, positions):
    elements = torch.full((1, len(positions)), ARGON, device=positions.device)
    return potential(elements, positions[None]).sum()


def cluster(side=3):
    axis = 3.8 * jnp.arange(side)
    lattice = jnp.stack(jnp.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
    return lattice + 0.1 * jax.random.normal(jax.random.key(0), lattice.shape)


def simulate(energy, positions, steps):
    """Velocity Verlet from rest. Returns the last positions, and each step's total energy."""
    energy_and_slope = jax.value_and_grad(energy)

    def step(state, _):
        positions, velocities, slope = state
        velocities -= TIME_STEP / 2 * slope / MASS
        positions += TIME_STEP * velocities
        potential, slope = energy_and_slope(positions)
        velocities -= TIME_STEP / 2 * slope / MASS
        return (positions, velocities, slope), potential + MASS / 2 * (velocities**2).sum()

    start = positions, jnp.zeros_like(positions), energy_and_slope(positions)[1]
    (positions, _, _), totals = jax.lax.scan(step, start, length=steps)
    return positions, totals


def main():
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    energy = make_primitive(argon_potential().to(device), method=energy_of)
    start = cluster()
    end, totals = jax.jit(lambda start: simulate(energy, start, 1000))(start)
    print(f"The potential energy went from {energy(start):.5f} to {energy(end):.5f} hartree.")
    print(f"The total energy stayed within {jnp.ptp(totals):.1e} hartree.")


if __name__ == "__main__":
    main()
