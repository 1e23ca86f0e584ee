"""The models that the suites share. All have random weights, so nothing is downloaded."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

from bench.case import DEVICE


def mlp() -> nn.Module:
    # Not tanh: MKL wakes its threads for it at any size, which would swamp the cost of a call.
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)
    # Frozen, so that no contender pays for an autograd graph that it does not use.
    return nn.Sequential(*layers).to(DEVICE).eval().requires_grad_(False)


def mlp_in_numpy(x: jax.Array, *weights: jax.Array) -> jax.Array:
    """The same function as `mlp`, in jax.numpy."""
    *hidden, (weight, bias) = zip(weights[::2], weights[1::2], strict=True)
    with jax.default_matmul_precision("highest"):  # Which is PyTorch's default.
        for w, b in hidden:
            x = jnp.maximum(x @ w.T + b, 0)
        return x @ weight.T + bias


def transformer(depth: int, width: int) -> nn.Module:
    options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, **options) for _ in range(depth))
    return nn.Sequential(*layers).to(DEVICE)


def minilm(quick: bool) -> nn.Module:
    """The architecture of all-MiniLM-L6-v2, from token ids to the last hidden state."""
    from transformers import BertConfig, BertModel

    depth, width, words = (1, 24, 100) if quick else (6, 384, 30522)
    config = BertConfig(
        vocab_size=words,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=12,
        intermediate_size=4 * width,
    )
    return FirstResult(BertModel(config, add_pooling_layer=False)).to(DEVICE).eval()


def resnet(quick: bool) -> nn.Module:
    """ResNet-50, from images to logits. In eval mode, since the peers mishandle BatchNorm."""
    from transformers import ResNetConfig, ResNetForImageClassification

    small = {"depths": [1], "hidden_sizes": [16], "embedding_size": 8} if quick else {}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **small)).to(DEVICE)
    # Without running statistics that fit the weights, activations would grow with each layer.
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model(images(4, quick))
    return FirstResult(model).eval()


def images(batch: int, quick: bool) -> torch.Tensor:
    side = 16 if quick else 224
    return torch.randn(batch, 3, side, side, device=DEVICE)


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]
