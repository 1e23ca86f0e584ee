"""Masked code takes a form of fixed size, in which the other elements do no harm."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


def piecewise(x):
    y, inside = torch.zeros_like(x), x > 0
    y[inside] = x[inside].sqrt() * x[inside].log()
    y[~inside] += (-x[~inside]).rsqrt()
    return (y * x).sum()


def by_table(x):
    """Unselected elements would give indices out of range, and a division by zero."""
    rows = x[x[:, 0] > 0]
    bins = (rows[:, 0] > 0).long() * 100 - 99
    return rows.softmax(1).gather(1, bins[:, None]).sum() + (7 // (bins + 99)).sum()


def pairs(x):
    first, second = (torch.cdist(x, x) < 1.5).triu(1).nonzero(as_tuple=True)
    return (1 / (x[first] - x[second]).norm(dim=-1)).sum()


CODE = {
    "piecewise": piecewise,
    "table": by_table,
    "mean": lambda x: x[x > -1].add(1).log().mean() + x[x > -1].min(),
    "density": lambda x: torch.distributions.Exponential(x[x > 0]).log_prob(x.exp()[x > 0]).sum(),
    "pairs": pairs,
    "loss": lambda x: F.mse_loss(x[x[:, 0] > -1][:, 0], x[x[:, 0] > -1][:, 1] * x.new_tensor(2.0)),
    "flat": lambda x: (x[x[:, 0] > 0] * x.new_tensor([1.0, 2])).flatten().sin().sum(),
}


@pytest.mark.parametrize("name", CODE)
def test_values_and_derivatives(name):
    function, rows = CODE[name], normal(3, 5, 2)
    f = make_primitive(function, backend="xla")
    step = jax.jit(lambda rows: (jax.vmap(jax.value_and_grad(f))(rows), jax.hessian(f)(rows[0])))
    values = torch.stack([function(tensor(x)) for x in rows])
    gradients = torch.stack([jacobian(function, tensor(x)) for x in rows])
    assert_close(step(rows), ((values, gradients), hessian(function, tensor(rows[0]))), 1e-3, 1e-4)
    assert "jaxtorch_prim_call" not in step.lower(rows).as_text()


def test_a_selected_element_still_fails_its_check():
    def density(x):
        return torch.distributions.Exponential(x[x > -1]).entropy().sum()

    found = jax.vmap(make_primitive(density, backend="xla"))(jnp.array([[1.0, -2], [1.0, -0.5]]))
    assert found[0] == 1 and jnp.isnan(found[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].cumsum(0).sum(),
        lambda x: x[x > 0][1:].sum(),
        lambda x: (x[x > 0] * x[x < 0]).sum(),
        lambda x: (x[x > 0] * torch.arange(x[x > 0].shape[0])).sum(),
    ],
)
def test_code_that_needs_the_selection_s_order_is_refused(function):
    with pytest.raises(Exception, match=r"a shape depends on values.*no form of fixed size"):
        make_primitive(function, backend="xla")(jnp.array([1.0, -1]))
