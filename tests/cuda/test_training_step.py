"""The training step of real architectures, against PyTorch's. A CPU gets small versions of them.

The weights are random, so nothing is downloaded. Two right programs round differently, so both
ours and PyTorch's are compared with PyTorch in float64, and ours may be three times as far off.
"""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxtorch_prim import make_primitive
from support import DEVICE

IS_FULL_SIZE = DEVICE.type == "cuda"


def gpt_2():
    small = {} if IS_FULL_SIZE else {"n_layer": 2, "n_embd": 48, "vocab_size": 512}
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(use_cache=False, **no_dropout, **small)
    with DEVICE:
        model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (4, 129 if IS_FULL_SIZE else 17))
    return model, tokens[:, :-1], tokens[:, 1:]


def resnet_50():
    small = {} if IS_FULL_SIZE else {"depths": [1, 1], "hidden_sizes": [32, 64]}
    config = transformers.ResNetConfig(num_labels=1000, **small)
    with DEVICE:
        model = transformers.ResNetForImageClassification(config)
    for name, parameter in model.named_parameters():
        # With the default weights, gradients in bfloat16 are all noise, and anything would pass.
        # So each block starts near the identity, and few activations lie at ReLU's corner.
        if name.endswith("layer.2.normalization.weight"):
            parameter.data.fill_(0.1)
        if name.endswith("normalization.bias"):
            parameter.data.fill_(1)
    side = 224 if IS_FULL_SIZE else 32
    return model, torch.randn(8, 3, side, side), torch.randint(1000, (8,))


def step_in_torch(model, x, labels, dtype):
    model = copy.deepcopy(model).to(dtype)
    logits = model(x.to(DEVICE, dtype if x.is_floating_point() else None)).logits
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.to(DEVICE).flatten())
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"loss": loss.detach(), **gradients, **dict(model.named_buffers())}


def steps_in_jax(model, x, labels, dtype):
    """Yields the same step several times. With CUDA graphs, the later ones are replayed."""
    f = make_primitive(model, backend="graph")

    def loss(params, buffers, x):
        output, buffers = f.apply_stateful(params, buffers, x)
        scores = jax.nn.log_softmax(output.logits.astype("float32"))
        return -jnp.take_along_axis(scores, labels.numpy()[..., None], -1).mean(), buffers

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    x = jnp.array(x.float().numpy(), dtype) if x.is_floating_point() else jnp.array(x.numpy())
    params, buffers = f.params(), f.buffers()
    for _ in range(4):
        (value, new_buffers), gradients = step(params, buffers, x)
        yield {"loss": value, **gradients, **new_buffers}


def as_tensor(array):
    """Through NumPy, so independent of the code under test."""
    return torch.from_numpy(np.array(array.astype("float32"))).to(DEVICE)


def distance(found, exact):
    assert found.shape == exact.shape
    return float((found.double() - exact).norm())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("make", [gpt_2, resnet_50])
def test_the_loss_gradients_and_statistics_are_as_exact_as_torch_s(make, dtype):
    model, x, labels = make()
    torch_dtype = getattr(torch, dtype)
    model.train().to(torch_dtype)
    x = x.to(torch_dtype) if x.is_floating_point() else x
    exact = step_in_torch(model, x, labels, torch.float64)
    theirs = step_in_torch(model, x, labels, torch_dtype)
    first, _, _, last = steps_in_jax(model, x, labels, dtype)

    sizes = {name: float(value.double().norm()) for name, value in exact.items()}
    # A few roundings are allowed too, where PyTorch's happen to cancel.
    floor = 4 * torch.finfo(torch_dtype).eps
    bounds = {name: 3 * distance(theirs[name], exact[name]) + floor * sizes[name] for name in exact}
    # Where a bound is as large as the value itself, even zeros would pass.
    telling = [name for name in exact if bounds[name] < sizes[name] / 2]
    assert len(telling) > 2 / 3 * len(exact), "PyTorch's own results are too inexact to judge by."
    for ours in (first, last):
        assert ours.keys() == exact.keys()
        errors = {name: distance(as_tensor(ours[name]), exact[name]) for name in exact}
        assert not {
            name: (errors[name], bounds[name]) for name in exact if not errors[name] <= bounds[name]
        }
