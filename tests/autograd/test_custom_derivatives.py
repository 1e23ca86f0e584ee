"""Derivatives are those of PyTorch's reverse mode, whatever the code does to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def with_backward(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, u):
            return backward(*ctx.saved_tensors, u)

    return Custom.apply


def in_numpy(function):
    return lambda *tensors: torch.as_tensor(
        function(*(t.detach().cpu().numpy() for t in tensors)), device=DEVICE
    )


def imported_cosine(enter):
    """A backward pass whose factor enters torch by a way that runs no operator."""

    def backward(x, u):
        return enter(np.cos(x.numpy(force=True)[None])).reshape(()).to(DEVICE) * u

    return with_backward(torch.sin, backward)


def frozen_square(x):
    with torch.no_grad():
        c = x**2
    return x * c


def hooked(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda u: 5 * u)
    return y


def slope(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


clip = with_backward(torch.clone, lambda x, u: u.clamp(-1, 1))
numpy_sin = with_backward(in_numpy(np.sin), in_numpy(lambda x, u: np.cos(x) * u))

# Each with its value and its derivative at 3.
STEERED = {
    "negated": (with_backward(torch.clone, lambda x, u: -u), 3.0, -1.0),
    "straight_through": (with_backward(torch.round, lambda x, u: u), 3.0, 1.0),
    "no_grad": (frozen_square, 27.0, 9.0),
    "detach": (lambda x: x * x.detach(), 9.0, 3.0),
    "data": (lambda x: x * x.data, 9.0, 3.0),
    "hook": (hooked, 3.0, 5.0),
}


@pytest.mark.parametrize("name", STEERED)
def test_steered_gradient_holds_in_both_modes_and_under_vmap(name, backend, jit):
    function, value, derivative = STEERED[name]
    f, xs = make_primitive(function, backend=backend), jnp.full(2, 3.0)
    assert_close(jit(jax.value_and_grad(f))(3.0), (value, derivative))
    assert_close(jit(slope(f))(3.0), derivative)
    for mapped in (jax.grad(lambda x: jax.vmap(f)(x).sum()), slope(jax.vmap(f))):
        assert_close(jit(mapped)(xs), np.full(2, derivative))


def test_autograd_inside_forward(backend, jit):
    def force(x):
        x.requires_grad_()
        return -torch.autograd.grad(x**4, x, create_graph=True)[0]

    f = make_primitive(force, backend=backend)
    assert_close(jit(jax.value_and_grad(f))(2.0), (-32.0, -48.0))
    assert_close(jit(slope(f))(2.0), -48.0)
    assert_close(jit(jax.vmap(jax.grad(jax.grad(f))))(jnp.array([1.0, 2.0])), np.array([-24, -48]))


def test_inner_autograd_that_drops_its_graph_is_not_called_zero(backend, jit):
    def force(x):
        x.requires_grad_()
        return -torch.autograd.grad(x**4, x)[0]

    f = make_primitive(force, backend=backend)
    assert_close(f(2.0 * jnp.ones(())), -32.0)
    with pytest.raises(Exception, match="create_graph"):
        jit(jax.grad(f))(2.0).block_until_ready()


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_numpy_function_has_first_order_gradients(backend, jit):
    f, x = make_primitive(numpy_sin, backend=backend), normal(3)
    assert_close(jit(jax.grad(lambda x: f(x).sum()))(x), jnp.cos(x))
    assert_close(jit(jax.vmap(jax.grad(f)))(x), jnp.cos(x))


OPAQUE = {
    "numpy": numpy_sin,
    "numpy_factor": with_backward(torch.sin, lambda x, u: in_numpy(np.cos)(x) * u),
    "dlpack_factor": imported_cosine(torch.from_dlpack),
    "buffer_factor": imported_cosine(lambda a: torch.frombuffer(a, dtype=torch.float32)),
    "once": with_backward(torch.sin, once_differentiable(lambda x, u: x.cos() * u)),
}


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("name", OPAQUE)
@pytest.mark.parametrize("derive", [slope, jax.hessian, lambda f: jax.grad(jax.grad(f))])
def test_an_opaque_backward_has_no_second_derivative(derive, name, backend, jit):
    f = make_primitive(lambda x: OPAQUE[name](x) + x**3, backend=backend)
    if derive is slope and name.endswith("_factor"):
        # Autograd sees how the result depends on the cotangent, which is all that a JVP needs.
        assert_close(jit(slope(f))(0.5), np.cos(0.5) + 0.75)
    else:
        with pytest.raises(Exception, match=r"jax\.grad and jax\.vjp work"):
            jit(derive(f))(0.5).block_until_ready()
    assert_close(jax.grad(f)(0.5), np.cos(0.5) + 0.75)


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_numpy_forward_with_a_backward_in_torch_has_second_derivatives(backend, jit):
    rate = np.array([0.5, 2.0], np.float32)
    # Like an imported value, it borrows its memory and is first seen in the backward pass.
    factor = torch.from_numpy(rate).to(DEVICE)
    code = with_backward(
        in_numpy(lambda x: np.sin(rate * x)), lambda x, u: factor * torch.cos(factor * x) * u
    )
    f, x = make_primitive(code, backend=backend), normal(2)
    expected = jax.hessian(lambda x: jnp.sin(rate * x).sum())(x)
    assert_close(jit(jax.hessian(lambda x: f(x).sum()))(x), expected)


NONLINEAR = {
    "clipped": lambda x: 5 * clip(x),
    "beside_a_smooth_path": lambda x: 5 * clip(x) + x.sin(),
    "guided": with_backward(torch.clone, lambda x, u: u.relu()),
    "normalised": with_backward(torch.clone, lambda x, u: u / u.abs().max()),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_backward_has_a_gradient_but_no_jvp(name, backend, jit):
    function = NONLINEAR[name]
    f, x = make_primitive(function, backend=backend), normal(3)
    leaf = tensor(x, requires_grad=True)
    function(leaf).sum().backward()
    with pytest.raises(Exception, match="clips"):
        jit(slope(f))(x).block_until_ready()
    assert_close(jit(jax.grad(lambda x: f(x).sum()))(x), leaf.grad)
    assert_close(jit(jax.grad(lambda x: jax.vmap(f)(x).sum()))(x), leaf.grad)


def branching(x):
    return x**2 if x.sum().item() > 0 else -3 * x


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_each_row_takes_its_own_branch(backend, jit):
    f, xs = make_primitive(branching, backend=backend), jnp.array([[1.0, 2.0], [-1.0, -2.0]])
    gradients = np.array([[2, 4], [-3, -3]])
    assert_close(jit(jax.vmap(f))(xs), np.array([[1, 4], [3, 6]]))
    assert_close(jit(jax.vmap(jax.grad(lambda x: f(x).sum())))(xs), gradients)
    assert_close(jit(jax.grad(lambda x: jax.vmap(f)(x).sum()))(xs), gradients)


@pytest.mark.parametrize("function", [branching, numpy_sin])
def test_graph_backend_refuses_code_that_needs_values(function, jit):
    with pytest.raises(Exception, match=r"cannot trace.*backend='auto'"):
        jit(make_primitive(function, backend="graph"))(normal(2))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Linear(3, 3)])
def test_reentrant_checkpointing_is_refused(first, backend, jit):
    def run(module, x):
        return checkpoint(module[1], module[0](x), use_reentrant=True).sum()

    module, x = nn.Sequential(first(), nn.Linear(3, 2)).to(DEVICE), normal(4, 3)
    f = make_primitive(module, method=run, backend=backend)
    with pytest.raises(Exception, match="use_reentrant=False"):
        jax.block_until_ready(jit(jax.grad(f.apply))(f.params(), x))


def test_a_backward_kernel_without_a_derivative_is_refused_by_name():
    f = make_primitive(
        lambda w, i: torch.nn.functional.embedding_bag(
            i, torch.ones(3, 2, device=w.device), mode="sum", per_sample_weights=w
        )
    )
    weights, indices = normal(1, 2), jnp.array([[0, 2]])
    assert_close(jax.grad(lambda w: f(w, indices).sum())(weights), jnp.full((1, 2), 2.0))
    with pytest.raises(Exception, match=r"DerivativeError.*per_sample_weights_backward"):
        jax.block_until_ready(jax.jvp(lambda w: f(w, indices), (weights,), (weights,)))


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_backward_that_autograd_cannot_record_is_refused_beyond_first_order(backend):
    double = with_backward(lambda x: 2 * x, lambda x, u: torch.mul(u, 2, out=torch.empty_like(u)))
    f, x = make_primitive(double, backend=backend), normal(3)
    assert_close(jax.grad(lambda x: f(x).sum())(x), jnp.full(3, 2.0))
    with pytest.raises(Exception, match=r"out=.*differentiable torch operators"):
        jax.block_until_ready(jax.jvp(f, (x,), (x,)))
