"""One export serves every size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import assert_close, normal


def exported(function, shape="b, t, 4", constraints=(), **options):
    dims = jax.export.symbolic_shape(shape, constraints=constraints)
    return jax.export.export(jax.jit(function), **options)(jax.ShapeDtypeStruct(dims, jnp.float32))


def on_cpu(array):
    return torch.tensor(np.asarray(array), requires_grad=True)


def writes(x):
    y = x.sin() * 1
    later = y[:, 1:]
    y[:, 0] += 1
    later.mul_(2)
    return y + later.sum()


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, u: 2 * u)


def sizes_as_numbers(x):
    places = torch.arange(x.shape[1])[:, None] + x.shape[0]
    return (Doubling.apply(x) * places / x.shape[1] ** 0.5)[:, ::2] + x.detach().mean()


def one_row_apart(x):
    return x.cos() if x.shape[0] == 1 else x.squeeze(0).softmax(1)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("code", [writes, sizes_as_numbers, one_row_apart])
def test_values_and_gradients(code):
    f = make_primitive(code, backend="xla")
    artefact = jax.export.deserialize(exported(f).serialize(vjp_order=1))
    for shape in (1, 1), (2, 2), (1, 6), (3, 17):
        x = normal(*shape, 4)
        y, pullback = jax.vjp(artefact.call, x)
        expected = code(leaf := on_cpu(x))
        gradient = torch.autograd.grad(expected, leaf, expected)
        assert_close((y, pullback(y)), (expected, gradient), 1e-4, 1e-3)


def test_state_and_several_platforms():
    net = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2))
    f = make_primitive(net, backend="xla")
    params, buffers, x = f.params(), f.buffers(), normal(3, 2, 6, 6)
    platforms = "cpu", "cuda", "tpu"
    step = exported(
        lambda x: f.apply_stateful(params, buffers, x), "b, 2, 6, 6", platforms=platforms
    )
    assert_close(step.call(x), (net(on_cpu(x)), dict(net.named_buffers())), 1e-4, 1e-5)


def test_a_size_that_takes_another_branch_is_spoilt():
    f = make_primitive(lambda x: 2 * x if x.shape[0] < 100 else x, backend="xla")
    with pytest.warns(UserWarning, match="gives NaN unless b < 100"):
        artefact = exported(f, "b, 4", ["b >= 2"])
    assert (artefact.call(jnp.ones((99, 4))) == 2).all()
    assert jnp.isnan(artefact.call(jnp.ones((100, 4)))).all()


def test_what_cannot_take_symbolic_shapes():
    with pytest.raises(errors.TracingError, match="only where b is"):
        exported(make_primitive(lambda x: sum(x), backend="xla"))
    with pytest.raises(errors.LoweringError, match="unfold"):
        exported(make_primitive(lambda x: x.unfold(2, 2, 1), backend="xla"))
    with pytest.raises(errors.InvalidTypeError, match="backend='xla'"):
        exported(make_primitive(torch.sin))
