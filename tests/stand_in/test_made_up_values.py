"""That no run ahead of time gives a kernel the values that it would fail an assertion for.

Kernels compute nothing here, so each bad value is made on the host, and copied to the device.
"""

import jax
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import journal
from jaxtorch_prim import make_primitive
from steps import GPU, key, zeros


def shifted(z, by):
    """`z + by` as integers. The made-up `z` rounds down to 0 at first, and is then 1."""
    return (z.cpu().long() + by).to(z.device)


@torch.library.custom_op("stand_in::look_up", mutates_args=())
def look_up(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return functional.embedding(rows, table)


# Each takes a matrix and indices, and has the kernel that it must not launch.
BAD_VALUES = {
    "embedding": (lambda x, z: functional.embedding(shifted(z, -2), x), "indexSelect|gather"),
    "gather": (lambda x, z: x.gather(1, shifted(z, -2)[:, None]), "gather"),
    "subscript": (lambda x, z: x[shifted(z, 9)], "index|gather"),
    "in place": (lambda x, z: x.clone().index_add_(0, shifted(z, 9), x), "indexFunc|scatter"),
    "one hot": (lambda x, z: functional.one_hot(shifted(z, 9), 4), "scatter"),
    "labels": (lambda x, z: functional.nll_loss(x, shifted(z, -2)), "nll_loss"),
    "repeats": (
        lambda x, z: torch.repeat_interleave(shifted(z, 2), output_size=3),
        "compute_cuda_kernel",
    ),
    "probabilities": (
        lambda x, z: functional.binary_cross_entropy((x.cpu() + 2).to(x.device), x),
        "binary_cross_entropy",
    ),
    "draw": (lambda x, z: torch.poisson((x.cpu() - 2).to(x.device)), "poisson"),
    "custom operator": (lambda x, z: look_up(x, shifted(z, -2)), "indexSelect|gather"),
}


def shapes_from_a_trial(code, dtype="float32"):
    def untraceable(x, z):
        z.cpu().numpy()
        return code(x, z)

    f = make_primitive(untraceable)
    return jax.eval_shape(f, zeros(4, 4, dtype=dtype), zeros(4), rng=key())


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_trial_raises_on_the_host_for_a_bad_value(name):
    code, kernel = BAD_VALUES[name]
    x, z = torch.zeros(4, 4, device=GPU), torch.zeros(4, device=GPU)
    with journal.recording() as unchecked:
        code(x, z)
    assert unchecked.launches(kernel)
    with journal.recording() as entries, pytest.raises((IndexError, RuntimeError), match="made-up"):
        shapes_from_a_trial(code)
    assert not entries.launches(kernel)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("code", [lambda x, z: functional.embedding(z, x), look_up])
def test_a_trial_goes_on_to_values_that_are_in_range(code, dtype):
    with journal.recording() as entries:
        result = shapes_from_a_trial(lambda x, z: code(x, shifted(z, -1)), dtype)
    assert result.shape == (4, 4)
    assert entries.launches("indexSelect|gather") == 1


def test_a_trial_runs_an_operator_that_has_no_cpu_kernel():
    cell = nn.LSTMCell(4, 4).to(GPU)
    with journal.recording() as entries:
        shapes_from_a_trial(lambda x, z: cell(x)[0])
    assert entries.launches("lstm_cell_forward") == 1


def test_a_trial_takes_a_dtype_that_only_the_cuda_kernel_has():
    with journal.recording() as entries:
        shapes_from_a_trial(lambda x, z: torch.histc(shifted(z, 1), 4, 0, 4).int())
    assert entries.launches("[hH]istogram") == 1


def test_no_probe_of_strides_samples_from_zeros():
    f = make_primitive(lambda x: torch.multinomial(x.t(), 2, True), backend="graph")
    with journal.recording() as entries:
        assert jax.eval_shape(f, zeros(8, 4), rng=key()).shape == (4, 2)
    assert not entries.launches("[mM]ultinomial")


def test_torch_s_own_run_of_an_operator_with_no_fake_kernel_is_checked():
    def validate(rows, columns):
        torch._validate_compressed_sparse_indices(True, rows, columns, 3, 4, 4)
        return rows

    f = make_primitive(validate, backend="graph", out_shapes=lambda rows, columns: rows)
    indices = zeros(4, dtype="int32")
    with journal.recording() as entries, pytest.raises(Exception, match="crow_indices"):
        jax.jit(f).lower(indices, indices)
    assert not entries.launches("compressed_sparse")


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("name", ["FLASH", "EFFICIENT", "CUDNN"])
def test_the_gradient_of_frozen_attention_is_traced_with_no_trial(name, dropout):
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout).to(GPU, torch.bfloat16)
    layer.requires_grad_(False)

    def attend(x):
        with sdpa_kernel(getattr(SDPBackend, f"{name}_ATTENTION")):
            return layer(x)

    f = make_primitive(attend)
    step = jax.jit(jax.grad(lambda x, key: f(x, rng=key).sum()))
    with journal.recording() as entries:
        step.lower(zeros(16, 2, 64, dtype="bfloat16"), key())
    assert not entries.launches("cublas")


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), lambda: nn.LSTM(64, 8)],
    ids=["fused encoder", "lstm"],
)
def test_the_gradient_of_a_frozen_layer_in_evaluation_is_traced_with_no_trial(layer):
    f = make_primitive(layer().to(GPU).eval().requires_grad_(False))
    step = jax.jit(jax.grad(lambda x: f(x)[0].sum()))
    # The two graphs' constants are compared on the device.
    with journal.flags_read_as(True):
        # The value's own trace runs the fused layer, if this torch has no fake kernel for it.
        jax.jit(f).lower(zeros(2, 16, 64))
        with journal.recording() as entries:
            step.lower(zeros(2, 16, 64))
    # The derivative's graph asks cuDNN for the size of its workspace.
    assert not entries.launches("cublas") and entries.launches("RNNForward") <= 1
