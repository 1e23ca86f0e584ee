"""The loss and all the weights' gradients of a transformer, where the arithmetic should count."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import torch
from torch import nn

from bench import peers
from bench.case import DEVICE, EAGER, OURS, PLAIN, Case, Run, Target, as_array, compiled
from bench.peers import TORCH2JAX, Function
from jaxtorch_prim import make_primitive


def cases(quick: bool) -> Iterator[Case]:
    depth, width, batch, tokens = (1, 32, 2, 8) if quick else (4, 256, 8, 128)
    model = nn.Sequential(*(_layer(width) for _ in range(depth))).to(DEVICE)
    parameters = dict(model.named_parameters())
    functional, weights = peers.with_weights_as_arguments(model)
    x, y = torch.randn(2, batch, tokens, width, device=DEVICE)

    def plain() -> Any:
        loss = nn.functional.mse_loss(model(x), y)
        return loss, list(torch.autograd.grad(loss, list(parameters.values())))

    def step(function: Function) -> Run:
        def loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
            return ((function(x, *weights) - y) ** 2).mean()

        arrays = jax.tree.map(as_array, (weights, x, y))
        return compiled(jax.value_and_grad(loss), *arrays)

    def ours(backend: str) -> Run:
        f = make_primitive(model, backend=backend)
        return step(lambda x, *values: f.apply(dict(zip(parameters, values, strict=True)), x))

    def callback(bridge: Function) -> Run:
        return step(peers.differentiable(bridge, functional, x, *weights))

    def torch2jax() -> Run:
        options = {"depth": 1, "nondiff_argnums": (0,)}
        return step(peers.torch2jax(functional, x, *weights, **options))

    yield Case(
        f"Gradient step, {depth}-layer transformer, width {width}, {batch}x{tokens} tokens",
        {
            PLAIN: lambda: plain,
            OURS: partial(ours, "graph"),
            EAGER: partial(ours, "eager"),
            TORCH2JAX: torch2jax,
            **{name: partial(callback, bridge) for name, bridge in peers.CALLBACKS.items()},
        },
        targets=(Target(PLAIN, 1 / 1.05),) if DEVICE.type == "cuda" else (),
    )


def _layer(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        width, 4, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
