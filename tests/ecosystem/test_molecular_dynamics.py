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


def test_replicas_run_on_one_graph_and_each_follows_its_own_trajectory(example):
    script = example("molecular_dynamics")
    energy = make_primitive(script.argon_potential().to(DEVICE), method=script.energy_of)
    starts = jax.vmap(lambda seed: script.cluster(seed=seed))(jax.numpy.arange(3))
    run = jax.jit(lambda start: script.simulate(energy, start, 20))
    assert_close(jax.vmap(run)(starts)[0], jax.numpy.stack([run(x)[0] for x in starts]), atol=1e-4)
    report = energy.explain(jax.vmap(jax.grad(energy)), starts)
    assert "It is vectorised over 3 rows." in report and "eager" not in report


def test_a_dimer_vibrates_as_the_formula_says(example):
    script = example("molecular_dynamics")
    energy = make_primitive(script.argon_potential().to(DEVICE), method=script.energy_of)
    dimer = script.relax(energy, jax.numpy.array([[0.0, 0, 0], [4.0, 0, 0]]), 400)
    stiffness = 72 * 2 ** (-1 / 3) * 3.8e-4 / 3.4**2
    expected = script.WAVENUMBER * (2 * stiffness / script.MASS) ** 0.5
    *rigid, stretch = script.frequencies(energy, dimer).tolist()
    # The potential's cutoff softens it a little.
    assert stretch == pytest.approx(expected, rel=0.15) and max(map(abs, rigid)) < 1
