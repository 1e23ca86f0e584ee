"""That layers trace and differentiate on CUDA's own kernels. No test here reads a value."""

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from steps import GPU, jax_step, key, recorded, zeros

pytestmark = pytest.mark.filterwarnings("error:RNN module weights")

LAYERS = {
    "lstm": lambda **options: nn.LSTM(8, 6, 2, **options),
    "projected": lambda **options: nn.LSTM(8, 6, 2, proj_size=3, bidirectional=True, **options),
    "gru": lambda **options: nn.GRU(8, 6, 2, bias=False, batch_first=True, **options),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_has_dropout_and_a_gradient_in_both_modes(name, backend):
    layer, x = LAYERS[name](dropout=0.5).to(GPU), zeros(5, 4, 8)
    training = jax_step(layer, x, key(), backend, flags=False)
    assert training.launches("RNNBackwardWeights") == 2
    assert training.launches("draw_noise") > 0
    evaluating = jax_step(layer.eval(), x, None, backend, flags=False)
    assert evaluating.launches("RNNBackwardWeights") == 1
    assert evaluating.launches("draw_noise") == 0


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_has_forward_mode_and_second_derivatives(name):
    f, x = make_primitive(LAYERS[name]().to(GPU), backend="graph"), zeros(2, 2, 8)
    params = jax.device_put(f.params(), x.sharding)

    def output(params, x):
        return f.apply(params, x)[0]

    gradient = jax.grad(lambda *args: (output(*args) ** 2).sum(), (0, 1))
    for function in (output, gradient):
        derivative = jax.jit(lambda *args, function=function: jax.jvp(function, args, args))
        assert recorded(derivative, params, x).launches("sigmoid")


def test_each_row_of_a_jacobian_gets_a_reserve_that_no_other_has_overwritten():
    f = make_primitive(nn.GRU(3, 3).to(GPU), backend="graph")
    jacobian = recorded(jax.jit(jax.jacrev(lambda x: f(x)[1])), zeros(4, 1, 3))
    assert (jacobian.launches("RNNForward"), jacobian.launches("RNNBackwardData")) == (1, 3)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6)

    def forward(self, x):
        self.lstm.flatten_parameters()
        packed = nn.utils.rnn.PackedSequence(x, torch.tensor([3, 2, 1]))
        return self.lstm(packed)[0].data


def test_a_packed_sequence_traces_in_a_model_that_flattens_its_weights():
    assert jax_step(Packing().to(GPU), zeros(6, 8), backend="graph").launches("RNNForward") == 1


@pytest.mark.parametrize(
    "layer, shape",
    [
        (lambda: nn.Conv1d(16, 16, 3, padding=1), (64, 16, 256)),
        (lambda: nn.Conv2d(16, 16, 3, groups=2), (16, 16, 32, 32)),
        (lambda: nn.Conv3d(16, 16, 1, bias=False), (4, 16, 16, 16, 16)),
    ],
)
def test_a_convolution_writes_into_xla_s_buffer(layer, shape):
    call = recorded(jax.jit(make_primitive(layer().to(GPU))), zeros(*shape))
    assert (call.launches("cudnnBackendExecute"), call.bytes_copied) == (1, 0)


def test_a_convolution_that_cudnn_does_not_take_keeps_its_own_kernel():
    layer = nn.Conv2d(16, 16, 3, groups=16).to(GPU)
    assert recorded(jax.jit(make_primitive(layer)), zeros(2, 16, 8, 8)).launches("depthwise") == 1


def test_draws_wait_for_the_key_only_where_torch_s_kernel_needs_a_seed(backend):
    def common(x):
        return torch.dropout(x, 0.5, True) + torch.randn_like(x) * torch.rand(4, device=x.device)

    def rare(x):
        return x.clone().exponential_() + x.clone().cauchy_()

    def waits(code):
        f = make_primitive(code, backend=backend)
        return recorded(jax.jit(f), zeros(4), rng=key()).synchronisations

    assert waits(common) == 0
    assert waits(rare) == (1 if backend == "graph" else 2)


def test_the_xla_backend_takes_a_graph_with_cudnn_s_workspaces():
    layers = nn.BatchNorm1d(4), nn.TransformerEncoderLayer(32, 2, 32, 0.0), nn.GRU(32, 4)
    step = jax_step(nn.Sequential(*layers).to(GPU), zeros(2, 4, 32), backend="xla")
    assert step.launches("RNNForward") == step.launches("RNNBackwardData") == 1
    assert not step.launches("BatchNormalization|fmha")
