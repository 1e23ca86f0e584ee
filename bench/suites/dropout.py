"""What a gradient step with dropout costs the host on CUDA.

The models are small, so that the host is what a step waits for. Nothing here reads a value, so it
also runs on the stand-in driver.
"""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import nn

from bench.case import DEVICE, Check, Run, compiled
from jaxtorch_prim import make_primitive

_WIDTH = 64
_WARM_UPS = 5


def _encoder() -> nn.Module:
    layer = partial(nn.TransformerEncoderLayer, _WIDTH, 4, 4 * _WIDTH, 0.1, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(4)))


def _mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(16):
        layers += nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers)


def _plain_step(model: nn.Module, x: torch.Tensor) -> Run:
    parameters = list(model.parameters())

    def step() -> None:
        # As in a wrapped call. Handing the backward pass to another thread would slow torch down.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(model(x).square().mean(), parameters)
        torch.cuda.synchronize()

    return step


def _our_step(model: nn.Module, x: torch.Tensor) -> Run:
    f = make_primitive(model)

    def loss(params: dict[str, jax.Array], x: jax.Array, key: jax.Array) -> jax.Array:
        return (f.apply(params, x, rng=key) ** 2).mean()

    array = jnp.ones(x.shape, str(x.dtype).removeprefix("torch."))
    return compiled(jax.value_and_grad(loss), f.params(), array, jax.random.key(0))


def _ratio(model: nn.Module, dtype: torch.dtype, rounds: int) -> float:
    """Returns our time over plain PyTorch's. They take turns, so both meet the same load."""
    model.to(DEVICE, dtype)
    x = torch.ones(8, 32, _WIDTH, device=DEVICE, dtype=dtype)
    steps = _our_step(model, x), _plain_step(model, x)
    ratios = []
    for _ in range(_WARM_UPS + rounds):
        ours, plain = map(_seconds, steps)
        ratios.append(ours / plain)
    return statistics.median(ratios[_WARM_UPS:])


def _seconds(step: Run) -> float:
    # As in a training loop, a step follows one of its own kind.
    step()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def cases(quick: bool) -> Iterator[Check]:
    rounds = 3 if quick else 300

    def ratios() -> dict[str, float]:
        return {
            "4 encoder layers, float32": _ratio(_encoder(), torch.float32, rounds),
            "4 encoder layers, bfloat16": _ratio(_encoder(), torch.bfloat16, rounds),
            "16-layer MLP, float32": _ratio(_mlp(), torch.float32, rounds),
        }

    yield Check("A gradient step with dropout, time over plain PyTorch's", ratios, at_most=1.15)
