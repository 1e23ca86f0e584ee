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


def columns_added_in_place(x):
    y = x.cos() * 1
    y[..., 0] += y[..., 1]
    y[..., 2:].add_(y[..., :2])
    y.transpose(0, 1)[-1].mul_(3)
    return y


def validated_density(x):
    return torch.distributions.Normal(x, 1, validate_args=True).log_prob(2 * x)


def branch_on_a_constant(x):
    rows = torch.zeros(2, 4)
    rows[1] = x.mean((0, 1))
    return x + rows.sum(0) if torch.arange(3).sum() > 2 else x


def strided_read(x):
    return x.sin().as_strided((x.shape[0] * x.shape[1], 3), (4, 1), 1)


def convolved(x):
    weight = torch.linspace(-1, 1, 24).view(2, 4, 3, 1)
    return nn.functional.conv2d(x.mT[..., None], weight, padding=(1, 0))


CODES = [writes, sizes_as_numbers, one_row_apart, columns_added_in_place, validated_density]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("code", [*CODES, branch_on_a_constant, strided_read, convolved])
def test_values_and_gradients(code):
    f = make_primitive(code, backend="xla")
    artefact = jax.export.deserialize(exported(f).serialize(vjp_order=1))
    for shape in (1, 1), (2, 2), (1, 6), (19, 17):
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


def test_a_failed_validation_is_spoilt():
    f = make_primitive(lambda x: torch.distributions.Normal(0, x, True).log_prob(x), backend="xla")
    artefact = exported(f, "b, 4")
    assert jnp.isfinite(artefact.call(jnp.ones((3, 4)))).all()
    assert jnp.isnan(artefact.call(jnp.ones((3, 4)).at[2, 1].set(-1))).all()


@pytest.mark.parametrize(
    ("shape", "written", "read"),
    [
        ("b, 6", np.s_[:, 1:], np.s_[:, :-1]),
        ("b, t", np.s_[:, 1:], np.s_[:, :-1]),
        # These two meet only at sizes below the one that is recorded.
        ("b, 6", np.s_[:3], np.s_[-3:]),
    ],
)
def test_a_write_to_elements_that_it_reads_is_refused(shape, written, read):
    def code(x):
        y = x * 1
        y[written] += y[read]
        return y

    with pytest.raises(errors.UnsupportedCodeError, match="also reads through another view"):
        exported(make_primitive(code, backend="xla"), shape)


@pytest.mark.parametrize("backend", ["auto", "eager", "xla"])
def test_every_backend_tells_the_shapes_of_its_results(backend):
    net = nn.Sequential(nn.Conv1d(4, 5, 3), nn.Flatten())
    f, (b, t) = make_primitive(net, backend=backend), jax.export.symbolic_shape("b, t")
    x = jax.ShapeDtypeStruct((b, 4, t + 3), jnp.float32)
    assert jax.eval_shape(f.apply, f.params(), x).shape == (b, 5 * (t + 1))
    assert jax.eval_shape(jax.grad(lambda x: f(x).sum()), x).shape == x.shape


def test_code_with_side_effects_does_not_run_for_its_shapes():
    runs = []
    f = make_primitive(
        lambda x: runs.append(1) or x.sum(),
        has_side_effect=True,
        out_shapes=jax.ShapeDtypeStruct((), jnp.float32),
    )
    with pytest.raises(errors.InvalidTypeError, match="symbolic shape"):
        jax.eval_shape(f, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.float32))
    assert not runs


def test_what_cannot_take_symbolic_shapes():
    with pytest.raises(errors.TracingError, match="only where b is"):
        exported(make_primitive(lambda x: sum(x), backend="xla"))
    branches = make_primitive(
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]), backend="xla"
    )
    with pytest.raises(errors.TracingError, match="cannot take symbolic shapes"):
        exported(branches)
    with pytest.raises(errors.LoweringError, match="unfold"):
        exported(make_primitive(lambda x: x.unfold(2, 2, 1), backend="xla"))
    with pytest.raises(errors.InvalidTypeError, match="backend='xla'"):
        exported(make_primitive(torch.sin))
