import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads
from torch.nn import functional as F

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


def wave(xp):
    return lambda x, y: xp.sin(x) * xp.exp(y)


def total(f):
    return lambda *args: f(*args).sum()


DERIVATIVES = {
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (y, x)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "hessian": lambda f: jax.hessian(total(f), (0, 1)),
    "third": lambda f: jax.jacrev(jax.jacfwd(jax.grad(total(f)), 1)),
    "linearize": lambda f: lambda x, y: jax.linearize(f, x, y)[1](y, x),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_equal_those_of_jax_numpy(name, backend, jit):
    f, derive = make_primitive(wave(torch), backend=backend), DERIVATIVES[name]
    x, y = normal(3), normal(3, seed=1)
    assert_close(jit(derive(f))(x, y), derive(wave(jnp))(x, y))


def test_linear_function_transposes_twice(backend, jit):
    f, x = make_primitive(lambda x: x.cumsum(0), backend=backend), normal(4)

    def transposed(g):
        return lambda u: jax.linear_transpose(g, x)(u)[0]

    assert_close(jit(transposed(f))(x), jnp.cumsum(x[::-1])[::-1])
    assert_close(jit(transposed(transposed(f)))(x), jnp.cumsum(x))


@pytest.mark.parametrize("function", [lambda x: x * x, lambda x: x + 1, torch.relu])
def test_transposing_a_nonlinear_function_is_an_error(function, backend, jit):
    f, x = make_primitive(function, backend=backend), normal(4)
    with pytest.raises(Exception, match="not linear"):
        jax.block_until_ready(jit(jax.linear_transpose(f, x))(x))
    assert_close(f(x), function(tensor(x)))


def test_complex_gradient_follows_jax_convention(backend, jit):
    f = make_primitive(lambda z: z.abs() ** 2, backend=backend)
    assert_close(jit(jax.grad(f))(jnp.complex64(1 + 2j)), 2 - 4j)


@pytest.mark.parametrize("is_complex", [False, True])
def test_complex_results_in_both_modes(is_complex, backend, jit):
    def spiral(xp):
        return lambda x: xp.exp(1j * x) * xp.conj(x)

    u = normal(3, seed=2) + 1j * normal(3, seed=3)
    x = normal(3) + 0.5j * normal(3, seed=1) if is_complex else normal(3)

    def derivatives(f):
        def gradient(x):
            return jax.vjp(f, x)[1](u)[0]

        return lambda x: (jax.jvp(f, (x,), (x,)), jax.jvp(gradient, (x,), (x,)))

    f = make_primitive(spiral(torch), backend=backend)
    assert_close(jit(derivatives(f))(x), derivatives(spiral(jnp))(x), atol=1e-5)


def test_hessian_vector_product_through_fused_attention(backend, jit):
    def written_out(q, k, v):
        scores = jnp.where(jnp.tri(5, dtype=bool), q @ k.mT / np.sqrt(8), -jnp.inf)
        return jax.nn.softmax(scores) @ v

    def product(f):
        gradient = jax.grad(lambda *a: (f(*a) ** 2).sum(), (0, 1, 2))
        return lambda *a: jax.jvp(gradient, a, a[::-1])[1]

    f = make_primitive(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), backend=backend
    )
    qkv = [normal(2, 2, 5, 8, seed=seed) for seed in range(3)]
    assert_close(jit(product(f))(*qkv), product(written_out)(*qkv), 1e-4, 1e-4)


@pytest.mark.parametrize("select", [lambda x: x.max(1), lambda x: x.sort(1), lambda x: x.topk(2)])
def test_results_with_indices_have_torch_gradients(select, backend, jit):
    f, x = make_primitive(select, backend=backend), normal(3, 4)
    leaf = tensor(x, requires_grad=True)
    (select(leaf).values ** 2).sum().backward()
    assert_close(jit(jax.grad(lambda x: (f(x).values ** 2).sum()))(x), leaf.grad)
    result, tangent = jit(lambda x: jax.jvp(f, (x,), (x,)))(x)
    assert_close(result.indices, select(leaf).indices)
    assert_close(tangent.values, result.values)
    assert tangent.indices.dtype == jax.dtypes.float0


def test_integer_boolean_and_unused_inputs(backend, jit):
    f = make_primitive(lambda x, i, mask, unused: (x[i] * mask).sum(), backend=backend)
    args = normal(3), jnp.array([2, 2, 0]), jnp.array([True, True, False]), normal(2)
    dx, di, dmask, unused = jit(jax.grad(f, (0, 1, 2, 3), allow_int=True))(*args)
    assert_close((dx, unused), (np.array([0, 0, 2]), np.zeros(2)))
    assert di.dtype == dmask.dtype == jax.dtypes.float0


def test_unused_result_does_not_poison_the_gradient(backend, jit):
    f = make_primitive(lambda x: (2 * x, x.sqrt()), backend=backend)
    assert_close(jit(jax.grad(lambda x: f(x)[0]))(0.0), 2.0)


def test_operand_without_a_tangent_does_not_poison_the_jvp(backend, jit):
    f = make_primitive(lambda x, y: x + y.sqrt(), backend=backend)
    assert_close(jit(lambda x: jax.jvp(lambda x: f(x, jnp.zeros(())), (x,), (x,))[1])(3.0), 3.0)


def test_same_array_twice_and_results_that_alias(backend, jit):
    f, x = make_primitive(lambda x, y: (x, x, x * y), backend=backend), normal(3)
    assert_close(jit(jax.grad(lambda x: sum(f(x, x)).sum()))(x), 2 + 2 * x)
    assert_close(jit(jax.hessian(lambda x: sum(f(x, x)).sum()))(x), 2 * jnp.eye(3))


@pytest.mark.parametrize("method", ["auto", "sequential", "expand_dims", "broadcast_all"])
def test_second_order_against_finite_differences(method, backend, x64):
    f = make_primitive(wave(torch), backend=backend, vmap_method=method)
    x, y = normal(2, 3, dtype=np.float64), normal(3, dtype=np.float64)
    check_grads(f, (x[0], y), order=2, modes=("fwd", "rev"))
    check_grads(jax.jit(jax.vmap(f, (0, None))), (x, y), order=2, modes=("fwd", "rev"))
