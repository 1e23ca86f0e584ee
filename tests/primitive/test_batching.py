import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, lasting_log, normal

METHODS = ["auto", "sequential", "expand_dims", "broadcast_all"]


def pooled(xp):
    return lambda x, y: xp.tanh(x * y).sum() * x


def rowwise(xp):
    return lambda x, y: xp.tanh(x * y).sum(-1)


def test_rows_are_mapped_in_one_call(backend, jit):
    calls, note = lasting_log()

    def function(x):
        note(x.shape)
        return x.sum()

    mapped, xs = jit(jax.vmap(make_primitive(function, backend=backend))), normal(256, 2, 3)
    assert_close(mapped(xs), xs.sum((1, 2)), atol=1e-5)
    assert 1 <= len(calls) <= 2
    assert "while" not in jax.jit(mapped).lower(xs).as_text()


@pytest.mark.parametrize(
    ("in_axes", "x_shape", "y_shape"),
    [((1, None), (2, 4, 3), (3,)), ((None, 0), (2, 3), (4, 3)), ((-1, 1), (2, 3, 4), (3, 4))],
)
def test_any_axes(in_axes, x_shape, y_shape, backend, jit):
    f, args = make_primitive(pooled(torch), backend=backend), (normal(*x_shape), normal(*y_shape))
    assert_close(jit(jax.vmap(f, in_axes, 1))(*args), jax.vmap(pooled(jnp), in_axes, 1)(*args))


@pytest.mark.parametrize("method", METHODS)
def test_nested_maps_and_their_gradient(method, backend, jit):
    def table(f):
        mapped = jax.vmap(jax.vmap(f, (1, None)), (None, 0))
        return lambda x, y: (
            mapped(x, y),
            jax.grad(lambda *a: (mapped(*a) ** 2).sum(), (0, 1))(x, y),
        )

    f = make_primitive(rowwise(torch), backend=backend, vmap_method=method)
    x, y = normal(3, 4), normal(2, 3)
    assert_close(jit(table(f))(x, y), table(rowwise(jnp))(x, y), atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_shared_operand_gets_per_example_gradients_and_their_sum(method, backend, jit):
    f = make_primitive(rowwise(torch), backend=backend, vmap_method=method)
    w, xs = normal(3), normal(4, 3)
    each = jax.vmap(jax.grad(rowwise(jnp)), (None, 0))(w, xs)
    assert_close(jit(jax.vmap(jax.grad(f), (None, 0)))(w, xs), each)
    assert_close(jit(jax.grad(lambda w: jax.vmap(f, (None, 0))(w, xs).sum()))(w), each.sum(0))
    assert_close(jit(jax.hessian(f))(w, xs[0]), jax.hessian(rowwise(jnp))(w, xs[0]))


@pytest.mark.parametrize("method", METHODS)
def test_mapping_over_weights_and_per_example_weight_gradients(method, backend, jit):
    def reference(p, x):
        return jnp.tanh(p["0.weight"] @ x + p["0.bias"])

    def everything(apply):
        def run(p, ensemble, xs):
            return (
                jax.vmap(apply, (0, None))(ensemble, xs[0]),
                jax.vmap(jax.grad(lambda p, x: apply(p, x).sum()), (None, 0))(p, xs),
                jax.grad(lambda p: jax.vmap(apply, (None, 0))(p, xs).sum())(p),
            )

        return run

    module = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(DEVICE)
    f = make_primitive(module, backend=backend, vmap_method=method)
    args = f.params(), jax.tree.map(lambda w: normal(5, *w.shape), f.params()), normal(4, 3)
    assert_close(jit(everything(f.apply))(*args), everything(reference)(*args))


@pytest.mark.parametrize(("method", "shared"), [("expand_dims", (1, 3)), ("broadcast_all", (4, 3))])
def test_code_sees_the_axes_that_pure_callback_would_give(method, shared, backend):
    seen, note = lasting_log()

    def function(x, y):
        note((x.shape, y.shape))
        return x + y

    f, x, y = make_primitive(function, backend=backend, vmap_method=method), normal(4, 3), normal(3)
    assert_close(jax.vmap(f, (0, None))(x, y), x + y)
    assert ((4, 3), shared) in seen


@pytest.mark.parametrize("method", ["expand_dims", "broadcast_all"])
def test_function_that_drops_the_batch_axis_is_an_error(method, backend, jit):
    f = make_primitive(lambda x: x.sum(), backend=backend, vmap_method=method)
    with pytest.raises(Exception, match="vmap_method='auto'"):
        jit(jax.vmap(f))(normal(4, 3)).block_until_ready()
    assert_close(f(normal(3)), normal(3).sum())


@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row(rows, backend, jit):
    f, x, y = make_primitive(pooled(torch), backend=backend), normal(rows, 3), normal(3)

    def run(f):
        return jax.value_and_grad(lambda y: jax.vmap(f, (0, None))(x, y).sum())

    assert_close(jit(run(f))(y), run(pooled(jnp))(y))


def fill(x, y):
    out = torch.zeros(2, 3, device=x.device)
    out[0], out[1, 1:] = x, y[1:]
    return out


AWKWARD = {
    "writes_into_a_constant": fill,
    "writes_into_the_shared_operand": lambda x, y: y.add_(x),
    "writes_into_the_row": lambda x, y: x.mul_(y),
    "only_the_shared_operand": lambda x, y: y.mul_(2),
    "transposed_view": lambda x, y: torch.outer(x, y).t().contiguous().view(-1),
    "masked_assignment": lambda x, y: x.clone().index_put_((x > 0,), y[0]),
    "strides": lambda x, y: (x * y).as_strided((2, 2), (1, 1)),
    "scalar_promotion": lambda x, y: x[0] * y.half(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_code_equals_a_loop(name, backend):
    f, xs, y = make_primitive(AWKWARD[name], backend=backend), normal(3, 4), normal(3)
    loop = jnp.stack([f(x, y) for x in xs.T])
    mapped = jax.vmap(f, (1, None))(xs, y)
    assert mapped.dtype == loop.dtype
    assert_close(mapped, loop, rtol=4 * np.finfo(loop.dtype).eps)


def test_a_sequential_map_sums_short_gradients_in_float32(any_backend, jit):
    f = make_primitive(torch.mul, backend=any_backend, vmap_method="sequential")
    rows = jnp.ones(1024, jnp.bfloat16)
    gradient = jax.grad(lambda weight: jax.vmap(f, (None, 0))(weight, rows).sum())
    assert jit(gradient)(rows[0]) == 1024
