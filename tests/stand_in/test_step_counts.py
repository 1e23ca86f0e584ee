"""What a training step asks of the driver, beside plain PyTorch's. No test here reads a value."""

import jax
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxtorch_prim import make_primitive
from steps import GPU, jax_step, key, recorded, torch_step, zeros


def test_an_mlp_s_step_multiplies_as_often_as_torch_s_and_never_waits():
    mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).to(GPU)
    ours, plain = jax_step(mlp, zeros(8, 32)), torch_step(mlp, zeros(8, 32))
    assert ours.launches("cublas") == plain.launches("cublas") == 5
    assert ours.synchronisations == 0
    assert {entry.device for entry in ours.of("launch")} == {GPU.index}
    assert len({entry.stream for entry in ours.of("launch")} - {0}) == 1


def assert_lean(module, x, rng=None, waits=0):
    ours, plain = jax_step(module.to(GPU), x, rng), torch_step(module, x)
    assert ours.synchronisations == waits
    assert 0.8 * plain.launches() < ours.launches() <= 1.15 * plain.launches()
    assert ours.bytes_copied <= 2 * sum(weight.nbytes for weight in module.parameters())
    return ours


def test_resnet_50_s_step_is_lean():
    config = transformers.ResNetConfig(num_labels=1000)
    step = assert_lean(transformers.ResNetForImageClassification(config), zeros(32, 3, 224, 224))
    assert step.launches("BatchNormalizationForward") == 53
    assert step.launches("assert_async") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gpt_2_s_step_with_dropout_is_lean(dtype):
    # Two of its twelve like layers, and few words, so that the weights do not hide the copies.
    config = transformers.GPT2Config(n_layer=2, vocab_size=1024, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    # Attention's dropout waits for the key. Float32's kernel needs it in the backward call too.
    waits = 2 if dtype == torch.float32 else 1
    assert_lean(model, zeros(8, 512, dtype="int32"), key(), waits)


class Attention(nn.Module):
    def __init__(self, kernel, dropout=0.0, has_mask=False):
        super().__init__()
        self.kernel, self.dropout, self.has_mask = kernel, dropout, has_mask
        self.project = nn.Linear(64, 192, device=GPU, dtype=torch.bfloat16)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mask = x[:, None, None, :, 0] > 0 if self.has_mask else None
        with sdpa_kernel(self.kernel):
            y = nn.functional.scaled_dot_product_attention(q, k, v, mask, self.dropout)
        return nn.functional.dropout(y, self.dropout)


# The name of each one's forward kernel. cuDNN's backward kernel has the same one.
KERNELS = {
    SDPBackend.FLASH_ATTENTION: ("flash_fwd", 1),
    SDPBackend.EFFICIENT_ATTENTION: ("fmha_cutlassF", 1),
    SDPBackend.CUDNN_ATTENTION: ("cudnnBackendExecute", 2),
}


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_fused_attention_runs_forward_once(kernel):
    name, count = KERNELS[kernel]
    step = jax_step(Attention(kernel), zeros(2, 20, 64, dtype="bfloat16"))
    assert (step.launches(name), step.synchronisations) == (count, 0)
    step = jax_step(Attention(kernel, 0.25), zeros(2, 20, 64, dtype="bfloat16"), key())
    if kernel == SDPBackend.EFFICIENT_ATTENTION:
        # The backward call gets its seeds from a launch on one token.
        assert (step.launches(name), step.synchronisations) == (2, 2)
    else:
        assert (step.launches(name), step.synchronisations) == (count, 1)


@pytest.mark.parametrize(
    "layer, shape, kernel",
    [
        (lambda: nn.BatchNorm2d(8), (4, 8, 6, 6), "BatchNormalizationForward"),
        (lambda: nn.BatchNorm2d(8).eval(), (4, 8, 6, 6), "BatchNormalizationForward"),
        (lambda: nn.BatchNorm1d(8), (4, 8), "batch_norm_collect_stat|BatchNormalizationForward"),
        (lambda: nn.LSTMCell(8, 8), (4, 8), "lstm_cell_forward"),
        (lambda: nn.GRUCell(8, 8), (4, 8), "gru_cell_forward"),
        (lambda: nn.LSTM(8, 8, 2), (5, 4, 8), "RNNForward"),
        (lambda: nn.GRU(8, 8, bidirectional=True).eval(), (5, 4, 8), "RNNForward"),
    ],
)
def test_a_layer_runs_forward_once(layer, shape, kernel):
    step = jax_step(layer().to(GPU), zeros(*shape))
    assert (step.launches(kernel), step.synchronisations) == (1, 0)


def test_a_channels_last_network_saves_batch_norm_s_reserve():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    step = jax_step(model.to(GPU, memory_format=torch.channels_last), zeros(4, 8, 16, 16))
    assert step.launches("BatchNormalizationForward") == step.launches("max_pool_forward") == 1


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_per_example_gradients_launch_the_same_for_any_number_of_rows(kernel):
    attention = Attention(kernel, has_mask=kernel != SDPBackend.FLASH_ATTENTION)
    f = make_primitive(nn.Sequential(attention, nn.Dropout()))
    gradient = jax.grad(lambda params, x, key: f.apply(params, x, rng=key).sum())

    def step(rows):
        x, keys = zeros(rows, 2, 20, 64, dtype="bfloat16"), jax.random.split(key(), rows)
        params = jax.device_put(f.params(), x.sharding)
        return recorded(jax.jit(jax.vmap(gradient, (None, 0, 0))), params, x, keys)

    few, many = step(4), step(32)
    assert few.launches() == many.launches()
    assert few.synchronisations == many.synchronisations == 0


def test_results_that_are_not_contiguous_go_through_the_layout_kernels():
    def launches(function, x):
        return [entry.name for entry in recorded(jax.jit(make_primitive(function)), x).of("launch")]

    x = zeros(1024, 1024)
    assert launches(torch.t, x) == ["tiled_transpose"]
    assert launches(lambda x: x[::2, ::2], x) == ["strided_copy"]
    assert launches(lambda x: [x[:4, i] for i in range(8)], x) == ["many_copies"]
