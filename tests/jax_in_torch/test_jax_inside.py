"""`make_torch_function` inside wrapped code, beside the same code in plain PyTorch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import errors, make_primitive, make_torch_function
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

in_jax = make_torch_function(lambda a, b: (jnp.sin(a) * b, jnp.argmax(a, -1)))


def in_torch(a, b):
    return a.clone().sin() * b.clone(), a.argmax(-1)


def between_layers(middle, x, w):
    h = (x @ w).tanh()
    y, best = middle(h, w[0])
    return middle(y @ w + h, x)[0] * best[:, None]


def views_and_writes(middle, x, w):
    h = (x @ w).T * 2
    row, picks = h[1], torch.arange(3, device=x.device) * 2**33
    y, _ = middle(h.T.clone(), w[0].expand(3, 4))
    h[:2] += y.T[2:]
    y.mul_(row[:, None].clone())
    z, _ = middle(h[::2], picks // 2**33)
    h.add_(z.sum())
    return y + h.T + row[:, None]


def resized(middle, x, w):
    total = torch.add(x.detach(), 1, out=x.new_empty(0))
    return middle(x, w[0])[0] * total.detach().add_(0).sign()


def checkpointed(middle, x, w):
    return checkpoint(between_layers, middle, x, w, use_reentrant=False)


def mapped_by_torch(middle, x, w):
    return torch.vmap(middle, (0, None))(x @ w, w[1])[0]


def nothing_else(middle, x, w):
    return middle(x, x)[0]


@pytest.fixture(params=["graph", "xla"])
def graph_backend(request):
    return request.param


def pair(code, backend):
    ours = make_primitive(lambda x, w: code(in_jax, x, w), backend=backend)
    return ours, make_primitive(lambda x, w: code(in_torch, x, w), backend="eager")


X, W = normal(3, 4), normal(4, 4)


def value_and_gradients(f):
    return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1)))(X, W)


@pytest.mark.parametrize(
    "code", [between_layers, views_and_writes, resized, checkpointed, mapped_by_torch, nothing_else]
)
def test_values_and_gradients(code, graph_backend):
    f, plain = pair(code, graph_backend)
    assert_close(f(X, W), code(in_torch, tensor(X), tensor(W)), 1e-4, 1e-5)
    assert_close(value_and_gradients(f), value_and_gradients(plain), 1e-3, 1e-4)


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: jax.vmap(f, (0, None))(normal(2, 3, 4), W),
        lambda f: jax.jvp(f, (X, W), (X, W)),
        lambda f: jax.vmap(jax.grad(lambda w, x: f(x, w).sum()), (None, 0))(W, normal(2, 3, 4)),
        lambda f: jax.hessian(lambda x: f(x, W).sum())(X),
    ],
    ids=["vmap", "jvp", "per example", "hessian"],
)
def test_transformations(transformed, graph_backend):
    assert_close(*map(transformed, pair(between_layers, graph_backend)), 1e-3, 1e-4)


def test_a_second_derivative_tells_apart_functions_that_close_over_other_arrays():
    first, second = (lambda x, row=row: jnp.sin(x * row) for row in W[:2])
    inner = [*map(make_torch_function, (first, second))]

    def product(f):
        return jax.jvp(jax.grad(lambda x: (f(x) ** 2).sum()), (X,), (X,))[1]

    f = make_primitive(lambda x: inner[0](x).exp() * inner[1](x).exp() ** 2)
    expected = product(lambda x: jnp.exp(first(x)) * jnp.exp(second(x)) ** 2)
    assert_close(jax.jit(lambda: product(f))(), expected, 1e-3, 1e-3)


@pytest.mark.slow_compile
def test_inductor():
    assert_close(*map(value_and_gradients, pair(between_layers, "inductor")), 1e-3, 1e-4)


def test_its_own_derivative_and_random_numbers_hold(graph_backend):
    @jax.custom_vjp
    def noisy(x):
        return x + jax.random.normal(jax.random.key(1), x.shape)

    noisy.defvjp(lambda x: (noisy(x), None), lambda _, u: (3 * u,))
    f = make_primitive(
        lambda x: make_torch_function(lambda y: noisy(y))(2 * x), backend=graph_backend
    )
    y, pullback = jax.vjp(f, X)
    assert_close((y, *pullback(X)), (noisy(2 * X), 6 * X))


def test_state_dropout_and_wrapped_code_inside_the_jax_function(graph_backend):
    class Net(nn.Module):
        def __init__(self, middle):
            super().__init__()
            self.before, self.middle = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4)), middle

        def forward(self, x):
            return self.before(self.middle(self.before(x)))

    def step(middle):
        f = make_primitive(Net(middle).to(DEVICE), backend=graph_backend)
        return f.apply_stateful(f.params(), f.buffers(), X, rng=jax.random.key(0))

    assert_close(step(make_torch_function(make_primitive(torch.sin))), step(torch.sin), 1e-4, 1e-5)


def test_it_is_inlined():
    f, _ = pair(between_layers, "auto")
    text = f.explain(X, W)
    assert text.count("stablehlo.custom_call") == 3 and "stablehlo.sine" in text


@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
def test_data_parallel():
    f = make_primitive(lambda x: in_jax(x.exp(), x)[0] + 1, data_parallel=True)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    found = jax.jit(f)(jax.device_put(W, rows))
    assert_close(found, jnp.sin(jnp.exp(W)) * W + 1, 1e-4)
    assert found.sharding == rows


def test_a_branch_on_values_is_checked():
    f = make_primitive(lambda x: y + 1 if (y := in_jax(x, x)[0]).isfinite().all() else x)
    assert_close(jax.jit(f)(X), jnp.sin(X) * X + 1)
    with pytest.raises(AT_ANY_TIME, match=r"test_jax_inside.py"):
        jax.block_until_ready(jax.jit(f)(X * jnp.nan))


def test_errors():
    with pytest.raises(AT_ANY_TIME, match="works inside code that traces"):
        jax.block_until_ready(pair(between_layers, "eager")[0](X, W))
    with pytest.raises(AT_ANY_TIME, match=r"does not fit in torch.int32"):
        jax.block_until_ready(make_primitive(lambda x: in_jax(x, x.long() + 2**40)[0])(X))

    def closing_over(w):
        return make_primitive(make_torch_function(lambda x: x @ w))(X).sum()

    with pytest.raises(errors.UnsupportedCodeError, match="closes over a tracer"):
        jax.grad(closing_over)(W)
