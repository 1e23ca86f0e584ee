"""Derivatives under vmap where torch's own batching rule, or a kernel's layout, once misled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor

CASES = {
    "cdist": lambda a: torch.cdist(a, a.detach()[:3].cos()),
    "cdist_1": lambda a: torch.cdist(a, a.detach().cos().expand(2, 4, 4), p=1),
    "solve": lambda a: torch.linalg.solve(a, a.detach().cos().expand(2, 4, 4)[..., :3]),
    "slogdet": lambda a: torch.linalg.slogdet(a)[1],
    # A row is contiguous and the batch is not, and then the other way round.
    "slogdet_of_a_block": lambda a: torch.linalg.slogdet(a[:, :2].contiguous()[:2])[1],
    "det_of_a_transpose": lambda a: torch.det(a.T + a[0, 0]),
    "trace": torch.trace,
    "index_fill": lambda a: (
        a * a.new_ones(4).index_fill(0, a.new_zeros(1).long(), a[0, 0].detach())
    ),
    "roll_of_a_scalar": lambda a: a[0, 0].roll(1),
}


@pytest.mark.parametrize("backend", ["graph", "eager", "xla"])
@pytest.mark.parametrize("name", CASES)
def test_jacobians_of_each_row(name, backend):
    f, xs = make_primitive(CASES[name], backend=backend), normal(3, 4, 4) + 3 * jnp.eye(4)
    expected = torch.stack([torch.autograd.functional.jacobian(CASES[name], tensor(x)) for x in xs])
    assert_close(jax.vmap(f)(xs), torch.stack([CASES[name](tensor(x)) for x in xs]), 1e-4, 1e-4)
    assert_close(jax.jacrev(f)(xs[1]), expected[1], 1e-4, 1e-4)
    assert_close(jax.vmap(jax.jacrev(f))(xs), expected, 1e-4, 1e-4)


def test_laplacian_of_a_log_determinant_for_each_walker():
    def laplacians(slogdet):
        hessian = jax.hessian(lambda a: slogdet(a)[1])
        return jax.vmap(lambda a: jnp.einsum("ijij", hessian(a)))(normal(3, 4, 4) + 3 * np.eye(4))

    ours = laplacians(make_primitive(torch.linalg.slogdet))
    assert_close(ours, laplacians(jnp.linalg.slogdet), 1e-4, 1e-4)


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
def test_a_cotangent_that_all_rows_share_causes_no_warning():
    f, xs = make_primitive(lambda x: torch.nn.functional.logsigmoid(x).sum()), normal(2, 3)
    assert_close(jax.jit(jax.vmap(jax.grad(f)))(xs), jax.nn.sigmoid(-xs))
