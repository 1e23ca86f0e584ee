"""A trace does what the real kernels do, where torch's fake kernels would not."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

OPERATORS = {
    "logsigmoid": lambda x: F.logsigmoid(x[0, 0].T),
    "pow": lambda x: 2 ** x[0, 0].T,
    "batch_norm": lambda x: F.batch_norm(x[0].permute(2, 1, 0), None, None, training=True),
    "a workspace among the results": lambda x: torch.ops.aten._batch_norm_with_update(
        x[0].permute(2, 1, 0), *(x.new_ones(4) for _ in range(4)), 0.1, 1e-5
    )[0],
    "roll": lambda x: x.contiguous(memory_format=torch.channels_last).roll(1, 2),
}


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_contiguous_copies_only_where_it_does_in_torch(operator, any_backend, jit):
    def function(x):
        y = operator(x)
        y.contiguous().zero_()
        return y

    x = normal(2, 3, 4, 5)
    assert_close(jit(make_primitive(function, backend=any_backend))(x), function(tensor(x)))


def test_a_batch_does_not_turn_a_view_into_a_copy(any_backend):
    def function(x):
        y = F.batch_norm(x, None, None, training=True)
        y.contiguous().add_(1)
        return y

    xs = normal(2, 3, 3, 2)
    expected = torch.stack([function(tensor(x)) for x in xs])
    assert_close(jax.vmap(make_primitive(function, backend=any_backend))(xs), expected, atol=1e-5)


def test_a_kernel_that_reads_the_stride_of_an_axis_of_size_1(any_backend, jit):
    def function(x):
        image = x.flatten(1, 2).transpose(1, 2).reshape(1, 4, 3, 3)
        return F.group_norm(image + 1, 4).sin().sum()

    x = normal(1, 3, 3, 4)
    leaf = tensor(x, requires_grad=True)
    y = function(leaf)
    found = jit(jax.value_and_grad(make_primitive(function, backend=any_backend)))(x)
    assert_close(found, (y, *torch.autograd.grad(y, leaf)), 1e-4, 1e-5)


def test_derivatives_that_avoid_torchs_faulty_batch_norm_backward(any_backend):
    def normalise(x):
        return F.batch_norm(x, None, None, training=True)

    def of_one_image(x):
        return normalise(x[0].contiguous().permute(2, 0, 1).unsqueeze(0))

    def row_major(x):
        return normalise(x.permute(0, 3, 1, 2).contiguous())

    f, x = make_primitive(of_one_image, backend=any_backend), normal(1, 4, 4, 3)
    expected = torch.autograd.functional.jacobian(row_major, tensor(x))
    assert_close(jax.jacfwd(f)(x), expected, 1e-4, 1e-5)
    if any_backend == "xla":
        assert_close(jax.jacrev(f)(x), expected, 1e-4, 1e-5)


def test_each_row_fills_its_own_element(any_backend, jit):
    f = make_primitive(lambda x, i: x.index_fill(0, i, -1.0), backend=any_backend)
    fill, x = jit(jax.vmap(f)), jnp.zeros((2, 3))
    assert fill(x, jnp.array([[-1], [0]])).tolist() == [[0, 0, -1], [-1, 0, 0]]


@pytest.mark.device_assertion
def test_no_row_fills_an_element_of_the_next(any_backend, jit):
    f = make_primitive(lambda x, i: x.index_fill(0, i, -1.0), backend=any_backend)
    fill, x = jit(jax.vmap(f)), jnp.zeros((2, 3))
    if any_backend == "xla":
        assert jnp.isnan(fill(x, jnp.array([[3], [0]]))[0]).all()
    else:
        with pytest.raises(AT_ANY_TIME, match="out of bounds"):
            fill(x, jnp.array([[3], [0]])).block_until_ready()


@pytest.mark.parametrize("backend", ["graph", "xla"])
def test_arithmetic_on_a_0d_index(backend, jit):
    def function(table, i):
        return table[i] * (3 - i) + i // 2 + 2**i

    found = jit(make_primitive(function, backend=backend))(normal(4, 2), jnp.int32(2))
    assert_close(found, normal(4, 2)[2] + 5)


MISTAKES = {
    "two dtypes": (lambda x: x @ x.double(), "dtype|scalar type"),
    "overflow": (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
    "growing target": (lambda x: x[0].clone().pow_(x), "shape"),
}


@pytest.mark.parametrize(("function", "message"), MISTAKES.values(), ids=MISTAKES)
def test_what_the_real_kernel_rejects_is_raised_while_tracing(function, message, any_backend):
    with pytest.raises(RuntimeError, match=message):
        function(tensor(normal(2, 2)))
    with pytest.raises(RuntimeError, match=message):
        jax.eval_shape(make_primitive(function, backend=any_backend), normal(2, 2))


@pytest.mark.filterwarnings("ignore")
def test_a_quantisation_observer_that_has_never_run(backend):
    quantization = pytest.importorskip("torch.ao.quantization")
    module = nn.Sequential(
        quantization.FusedMovingAvgObsFakeQuantize(
            quantization.MovingAveragePerChannelMinMaxObserver,
            qscheme=torch.per_channel_affine,
        )
    )
    f, x = make_primitive(module.to(DEVICE), backend=backend), normal(2, 3)
    with pytest.raises(errors.UnsupportedCodeError, match="once in torch"):
        f.apply_stateful({}, f.buffers(), x)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_frozen_torchscript_module(backend, jit):
    module, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(DEVICE).eval(), normal(4, 3)
    f = make_primitive(torch.jit.freeze(torch.jit.script(module)), backend=backend)
    assert_close(jit(f)(x), module(tensor(x)))
