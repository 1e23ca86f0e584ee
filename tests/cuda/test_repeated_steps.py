"""Layers that take paths of their own on CUDA, against PyTorch, with and without CUDA graphs."""

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

MODELS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(6, 8, 3, padding=1),
        nn.Unflatten(2, (4, 4)),
        nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
    ),
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True),
    "lstm": lambda: nn.LSTM(16, 8, 2, bidirectional=True).eval(),
    "gru": lambda: nn.GRU(16, 8, batch_first=True),
}


@pytest.fixture(params=["0", pytest.param("1", marks=pytest.mark.gpu)], autouse=True)
def _graphs(request, monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CUDA_GRAPHS", request.param)


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", MODELS)
def test_each_of_many_steps_is_right(name):
    model = MODELS[name]().to(DEVICE)
    f = make_primitive(model, backend="graph")

    def loss(params, buffers, x):
        y, buffers = f.apply_stateful(params, buffers, x)
        return (first(y)[:, 0] ** 3).sum(), buffers

    step, params, buffers = jax.jit(jax.grad(loss, has_aux=True)), f.params(), f.buffers()
    # All are kept, so that addresses keep changing and every kind of graph gets its turn.
    batches, results = [normal(4, 6, 16, seed=n) for n in range(12)], []
    for x in batches:
        results.append(step(params, buffers, x))
        buffers = results[-1][1]
    for x, (gradients, buffers) in zip(batches, results, strict=True):
        model.train().zero_grad()
        (first(model(tensor(x)))[:, 0] ** 3).sum().backward()
        assert_close(gradients, {n: p.grad for n, p in model.named_parameters()}, 1e-3, 1e-4)
        assert_close(buffers, dict(model.named_buffers()), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["attention", "lstm", "gru"])
def test_mapped_and_forward_derivatives_agree_with_the_plain_one(name):
    f = make_primitive(MODELS[name]().to(DEVICE), backend="graph")
    xs, direction = normal(3, 2, 4, 16), normal(2, 4, 16)

    def loss(x):
        return (first(f(x))[:, 0] ** 3).sum()

    gradients = [jax.grad(loss)(x) for x in xs]
    assert_close([*jax.vmap(jax.grad(loss))(xs)], gradients, 1e-3, 1e-4)
    slope = jax.jvp(loss, (xs[0],), (direction,))[1]
    assert_close(slope, (gradients[0] * direction).sum(), 1e-3, 1e-4)


def test_a_replayed_call_draws_from_each_call_s_own_key():
    f = jax.jit(make_primitive(lambda x: torch.dropout(x, 0.5, True)))
    x, keys = normal(256), [*jax.random.split(jax.random.key(0), 6)]
    drawn = [f(x, rng=key) for key in keys * 3]
    assert_close(drawn[6:], drawn[:12], 0, 0)
    assert len({result.tobytes() for result in drawn}) == 6
