"""backend="xla" where it wins, on small work, and where libtorch's kernels win."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

from bench import models, peers, steps
from bench.case import DEVICE, OURS, PLAIN, XLA, Case, Run, Target, Unavailable, as_array, compiled
from bench.peers import TORCH2JAX, Function

NUMPY = "jax.numpy"
TORCHAX = "torchax"


def cases(quick: bool) -> Iterator[Case]:
    depth, width, batch, tokens = (1, 32, 2, 8) if quick else (4, 256, 8, 128)
    name = f"{depth}-layer transformer, width {width}, {batch}x{tokens} tokens"
    yield _step(name, models.transformer(depth, width), batch, tokens, width)
    channels, side = (4, 8) if quick else (64, 56)
    name = f"3 convolutions of {channels} channels, 8 images of {side}x{side}"
    yield _step(name, _convolutions(channels), 8, channels, side, side)
    # Last, since importing torchax changes torch for the whole process.
    if importlib.util.find_spec("torchax"):
        yield _small_mlp(quick, with_torchax=True)


def mlp_cases(quick: bool) -> Iterator[Case]:
    yield _small_mlp(quick, with_torchax=False)


def _convolutions(channels: int) -> nn.Module:
    # Not ReLU, whose gradient jumps where rounding moves an activation across zero.
    blocks = ((nn.Conv2d(channels, channels, 3, padding=1), nn.SiLU()) for _ in range(3))
    return nn.Sequential(*(layer for block in blocks for layer in block)).to(DEVICE)


def _step(name: str, model: nn.Module, *shape: int) -> Case:
    x = torch.randn(shape, device=DEVICE)
    model.requires_grad_()
    weights = list(model.parameters())

    def plain() -> Any:
        loss = model(x).square().mean()
        return loss, list(torch.autograd.grad(loss, weights))

    def ours(backend: str) -> Run:
        f = steps.wrapped(model, backend)
        step = jax.value_and_grad(lambda weights, x: jnp.square(f(x, *weights)).mean())
        return compiled(step, *jax.tree.map(as_array, (weights, x)))

    contenders = {PLAIN: lambda: plain, OURS: partial(ours, "graph"), XLA: partial(ours, "xla")}
    return Case(f"XLA or libtorch: gradient step, {name}", contenders)  # type: ignore[arg-type]


def _torchax(module: nn.Module) -> Function:
    try:
        import torchax  # type: ignore[import-not-found, unused-ignore]
    except Exception as error:
        raise Unavailable(f"it does not import ({type(error).__name__}: {error})") from error
    _, function = torchax.extract_jax(module)
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *weights: function(dict(zip(names, weights, strict=True)), (x,))


def _small_mlp(quick: bool, *, with_torchax: bool) -> Case:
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
        f"That MLP in a loop, beside {TORCHAX if with_torchax else NUMPY}",
        {
            PLAIN: lambda: plain,
            OURS: lambda: looped(steps.wrapped(mlp)),
            XLA: lambda: looped(steps.wrapped(mlp, "xla")),
            NUMPY: lambda: looped(models.mlp_in_numpy),
            TORCH2JAX: lambda: looped(peers.torch2jax(functional, x, *weights)),
            **({TORCHAX: lambda: looped(_torchax(mlp))} if with_torchax else {}),
        },
        calls=count,
        targets=(Target(NUMPY, 1 / 1.1, of=XLA), Target(TORCH2JAX, 25, of=XLA)),
    )
