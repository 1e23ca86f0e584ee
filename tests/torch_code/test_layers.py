import pytest
import torch
from agreement import assert_agrees
from torch import nn
from torch.nn.utils import parametrizations

from support import Experts, normal


def first(module, x):
    return module(x)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, bidirectional=True),
        lambda: nn.GRU(4, 3, num_layers=2, batch_first=True),
    ],
    ids=["lstm", "gru"],
)
def test_recurrent_layers(make, backend):
    assert_agrees(make(), normal(2, 2, 4), backend, method=first)


@pytest.mark.parametrize("backend", ["eager", "graph", "xla"])
def test_mixture_of_experts_in_float32(backend):
    assert_agrees(Experts(), normal(6, 8), backend)


def test_packed_sequences(backend):
    def run(module, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 2])
        return nn.utils.rnn.pad_packed_sequence(module(packed)[0])[0]

    assert_agrees(nn.GRU(4, 3), normal(3, 2, 4), backend, method=run, traces=False)


@pytest.mark.parametrize("training", [True, False])
def test_fused_attention(training, backend):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True).train(training)
    assert_agrees(layer, normal(2, 3, 4), backend)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "parametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
    ids=["weight_norm", "spectral_norm", "orthogonal", "old_weight_norm", "old_spectral_norm"],
)
def test_parametrizations(parametrize, backend):
    def make():
        torch.manual_seed(0)
        return parametrize(nn.Linear(4, 3))

    assert_agrees(make(), normal(2, 4), backend, twin=make())


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d, lambda c: nn.InstanceNorm2d(c, affine=True, track_running_stats=True)],
    ids=["batch", "instance"],
)
def test_convolution_block_in_training_mode(norm, backend):
    block = nn.Sequential(
        nn.Conv2d(2, 3, 3, bias=False), norm(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    )
    assert_agrees(block, normal(2, 2, 6, 6), backend)


def test_sparse_embedding_gradient(backend):
    def run(module, x):
        return module(x.argmax(1)) * x

    assert_agrees(nn.Embedding(3, 3, sparse=True), normal(4, 3), backend, method=run, traces=False)
