"""backend="xla" where it wins, on small work, and where libtorch's kernels win."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

from bench import models, peers, steps
from bench.case import (
    DEVICE,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    XLA,
    Case,
    Run,
    Target,
    as_array,
    compiled,
)
from bench.peers import TORCH2JAX, Function

NUMPY = "jax.numpy"


def cases(quick: bool) -> Iterator[Case]:
    depth, width, batch, tokens = (1, 32, 2, 8) if quick else (4, 256, 8, 128)
    name = f"{depth}-layer transformer, width {width}, {batch}x{tokens} tokens"
    yield _step(name, models.transformer(depth, width), batch, tokens, width)
    channels, side = (4, 8) if quick else (64, 56)
    name = f"3 convolutions of {channels} channels, 8 images of {side}x{side}"
    yield _step(name, _convolutions(channels), 8, channels, side, side)


def mlp_cases(quick: bool) -> Iterator[Case]:
    yield _small_mlp(quick)


def _convolutions(channels: int) -> nn.Module:
    # Not ReLU, whose gradient jumps where rounding moves an activation across zero.
    blocks = ((nn.Conv2d(channels, channels, 3, padding=1), nn.SiLU()) for _ in range(3))
    return nn.Sequential(*(layer for block in blocks for layer in block)).to(DEVICE)


def _step(name: str, model: nn.Module, *shape: int) -> Case:
    x = torch.randn(shape, device=DEVICE)
    model.requires_grad_()
    weights = list(model.parameters())

    def torch_loss() -> torch.Tensor:
        return model(x).square().mean()

    def plain(compute_loss: Function) -> Any:
        loss = compute_loss()
        return loss, list(torch.autograd.grad(loss, weights))

    def from_jax(f: Function) -> Run:
        step = jax.value_and_grad(lambda weights, x: jnp.square(f(x, *weights)).mean())
        return compiled(step, *jax.tree.map(as_array, (weights, x)))

    contenders: steps.Contenders = {
        PLAIN: lambda: partial(plain, torch_loss),
        OURS: lambda: from_jax(steps.wrapped(model)),
        XLA: lambda: from_jax(steps.wrapped(model, "xla")),
        TORCH_COMPILE: lambda: partial(plain, peers.torch_compile(torch_loss)),
        **steps.translated(model, from_jax),
    }
    return Case(f"XLA or libtorch: gradient step, {name}", contenders, is_apart=True)


def _small_mlp(quick: bool) -> Case:
    count = 5 if quick else 100
    mlp, x = models.mlp(), torch.randn(8, 32, device=DEVICE)
    functional, weights = peers.with_weights_as_arguments(mlp)

    def plain() -> torch.Tensor:
        y = x
        for _ in range(count):
            y = mlp(y)
        return y

    def looped(function: Function) -> Run:
        def loop(start: jax.Array, *weights: jax.Array) -> jax.Array:
            return jax.lax.fori_loop(0, count, lambda _, x: function(x, *weights), start)

        return compiled(loop, *map(as_array, (x, *weights)))

    return Case(
        f"That MLP in a loop, beside {NUMPY}",
        {
            PLAIN: lambda: plain,
            OURS: lambda: looped(steps.wrapped(mlp)),
            XLA: lambda: looped(steps.wrapped(mlp, "xla")),
            NUMPY: lambda: looped(models.mlp_in_numpy),
            TORCH2JAX: lambda: looped(peers.torch2jax(functional, x, *weights)),
            **steps.translated(mlp, looped),
        },
        calls=count,
        targets=(Target(NUMPY, 1 / 1.1, of=XLA), Target(TORCH2JAX, 25, of=XLA)),
    )
