"""Results that autograd's graph does not lead to."""

import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal

REBUILT = {
    "item": lambda x: x.new_tensor((x * x).sum().item()),
    "float": lambda x: x.new_tensor(sum(float(element) for element in x * x)),
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", REBUILT)
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_result_that_is_rebuilt_from_numbers_has_no_derivative(name, derivative, jit):
    f = make_primitive(REBUILT[name])
    with pytest.raises(Exception, match="not connected to the inputs"):
        jax.block_until_ready(jit(derivative(f))(normal(3)))


def test_a_number_that_is_only_a_part_of_the_result_is_a_constant(jit):
    x = normal(3)
    f = make_primitive(lambda x: (x * x.max().item()).sum())
    assert_close(jit(jax.grad(f))(x), jnp.full(3, x.max()))


def test_a_result_from_no_grad_has_zero_derivative_and_one_warning(any_backend, jit):
    f = make_primitive(torch.no_grad()(lambda x: (x * x).sum()), backend=any_backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert_close(jit(jax.grad(f))(normal(3)), jnp.zeros(3))
    assert sum("under no_grad" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error:The derivative is zero")
@pytest.mark.parametrize("code", [lambda x: x.detach().sum(), lambda x: (x > 0).float().sum()])
def test_a_result_that_is_cut_off_on_purpose_has_zero_derivative(code, any_backend, jit):
    f = make_primitive(code, backend=any_backend)
    assert_close(jit(jax.grad(f))(normal(3)), jnp.zeros(3))
