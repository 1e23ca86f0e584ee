"""Where PyTorch raises or has no defined answer, backend="xla" gives no plausible numbers."""

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import errors, make_primitive
from support import assert_close, normal, run_python, tensor


def shifted(x):
    x[:, 1:] += x[:, :-1]
    return x


def scaled_by_its_corner(x):
    x[0] *= x[0, 0]
    return x


@pytest.mark.parametrize("function", [shifted, scaled_by_its_corner])
def test_a_write_that_overlaps_its_source_is_refused(function, jit):
    with pytest.raises(errors.JaxTorchError, match=r"[Cc]lone"):
        jit(make_primitive(function, backend="xla"))(normal(3, 3))


def test_a_write_beside_its_source_is_right(jit):
    def function(x):
        x[:, ::2] += x[:, 1::2]
        x *= x
        return x

    x = normal(3, 4)
    assert_close(jit(make_primitive(function, backend="xla"))(x), function(tensor(x)))


def test_a_negative_rate_gives_nan(jit):
    f = make_primitive(torch.poisson, backend="xla")
    assert jnp.isnan(jit(f)(-jnp.ones(3), rng=jax.random.key(0))).all()


def test_loops_end():
    run_python(
        """
        import jax, jax.numpy as jnp, pytest, torch
        from jaxtorch_prim import make_primitive

        def xla(function):
            return make_primitive(function, backend="xla")

        matrix = jnp.arange(16.0).reshape(4, 4).at[0, 0].set(jnp.inf)
        assert jnp.isnan(xla(torch.linalg.pinv)(matrix)).all()
        polynomial = xla(torch.special.legendre_polynomial_p)
        jax.block_until_ready(polynomial(jnp.zeros(1), jnp.full(1, 1e30)))

        step = xla(lambda table, i: (table[i].sum(), table[i].sum() > 0))
        goes_on = lambda state: ~state[1]
        with pytest.raises(jax.errors.JaxRuntimeError, match="ind"):
            start = jnp.float32(0), False
            body = lambda _: step(jnp.ones(3), jnp.array([7]))
            jax.block_until_ready(jax.jit(lambda: jax.lax.while_loop(goes_on, body, start))())
        """,
        timeout=120,
    )
