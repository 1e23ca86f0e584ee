import copy

import jax
import jax.numpy as jnp
import torch
from scipy.integrate import solve_ivp

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def test_solution_and_gradients_match_scipy_on_the_plain_module(example, x64):
    script, start = example("diffrax_stiff_ode"), jnp.ones(2)
    field = script.Field().to(DEVICE, torch.float64)
    f = make_primitive(field)

    def loss(params, start):
        solution = script.solve(f, params, start, tolerance=1e-8)
        return (solution.ys**2).sum(), (solution.ys, solution.stats["num_steps"])

    grads, (ys, steps) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(f.params(), start)
    # An explicit solver would need thousands.
    assert steps < 300

    direction = jax.tree.map(lambda g: normal(*g.shape, dtype=float), grads)

    @torch.no_grad()
    def reference(distance):
        moved = copy.deepcopy(field)
        for name, weight in moved.named_parameters():
            weight += distance * tensor(direction[0][name])
        return solve_ivp(
            lambda t, y: moved(tensor(y)).cpu().numpy(),
            (0, script.TIMES[-1]),
            start + distance * direction[1],
            "LSODA",
            script.TIMES,
            rtol=1e-11,
            atol=1e-11,
        ).y.T

    assert_close(ys, reference(0), atol=1e-6)
    slope = ((reference(1e-4) ** 2).sum() - (reference(-1e-4) ** 2).sum()) / 2e-4
    along = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, grads, direction)))
    assert_close(along, slope, rtol=1e-4)
