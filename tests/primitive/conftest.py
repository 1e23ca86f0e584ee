import jax
import pytest


@pytest.fixture(params=["direct", "jit"])
def jit(request):
    """`jax.jit`, or nothing at all."""
    return jax.jit if request.param == "jit" else lambda function: function
