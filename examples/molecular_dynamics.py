"""Simulates replicas of an argon cluster, and finds its vibrations, with a potential from TorchANI.

The potential builds a neighbour list whose length changes as the atoms move, and differs between
replicas. Forces come from `jax.grad`, replicas from `jax.vmap` and frequencies from `jax.hessian`.
Units are angstroms, hartrees and atomic mass units.
"""

import jax
import jax.numpy as jnp
import torch
from torchani.potentials import LennardJones

from jaxtorch_prim import make_primitive

ARGON, MASS = 18, 39.948
# In these units, about 10 femtoseconds.
TIME_STEP = 5.0
# An angular frequency of 1 in these units, in waves per centimetre.
WAVENUMBER = 2720.2


def argon_potential():
    return LennardJones(("Ar",), eps=(3.8e-4,), sigma=(3.4,), cutoff=8.0)


def energy_of(potential, positions):
    elements = torch.full((1, len(positions)), ARGON, device=positions.device)
    return potential(elements, positions[None]).sum()


def cluster(side=3, seed=0):
    axis = 3.8 * jnp.arange(side)
    lattice = jnp.stack(jnp.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
    return lattice + 0.1 * jax.random.normal(jax.random.key(seed), lattice.shape)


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


def relax(energy, positions, steps=2000):
    """Slides down to the nearest minimum, by gradient descent with momentum."""

    def step(_, state):
        positions, velocities = state
        velocities = 0.95 * velocities - 30 * jax.grad(energy)(positions)
        return positions + velocities, velocities

    return jax.lax.fori_loop(0, steps, step, (positions, jnp.zeros_like(positions)))[0]


def frequencies(energy, positions):
    """Those of the normal modes, in waves per centimetre. The lowest are rigid motions, near 0."""
    hessian = jax.hessian(energy)(positions).reshape(positions.size, -1)
    squares = jnp.linalg.eigvalsh(hessian / MASS)
    return WAVENUMBER * jnp.sign(squares) * jnp.sqrt(jnp.abs(squares))


def main():
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    energy = make_primitive(argon_potential().to(device), method=energy_of)
    starts = jax.vmap(lambda seed: cluster(seed=seed))(jnp.arange(32))
    ends, totals = jax.jit(jax.vmap(lambda start: simulate(energy, start, 500)))(starts)
    drift = jnp.ptp(totals, axis=1).max()
    print(f"In each of {len(starts)} replicas, the total energy stayed within {drift:.1e} hartree.")

    minimum = jax.jit(lambda end: relax(energy, end))(ends[0])
    modes = jax.jit(lambda positions: frequencies(energy, positions))(minimum)[6:]
    print(f"{len(modes)} vibrations, from {modes[0]:.1f} to {modes[-1]:.1f} waves per centimetre")


if __name__ == "__main__":
    main()
