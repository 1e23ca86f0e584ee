import jax
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, tensor

pytest.importorskip("torchani")


def test_the_trajectory_is_pytorchs_and_conserves_energy(example):
    script = example("molecular_dynamics")
    potential, start, dt = script.argon_potential().to(DEVICE), script.cluster(), script.TIME_STEP
    energy = make_primitive(potential, method=script.energy_of)
    end, totals = jax.jit(lambda start: script.simulate(energy, start, 60))(start)

    def acceleration(x):
        x = x.detach().requires_grad_()
        return -torch.autograd.grad(script.energy_of(potential, x), x)[0] / script.MASS

    x = tensor(start)
    v = dt / 2 * acceleration(x)
    for _ in range(60):
        x = x + dt * v
        v = v + dt * acceleration(x)
    assert_close(end, x, atol=1e-4)
    assert jax.numpy.ptp(totals) < 0.01 * (energy(start) - energy(end))
