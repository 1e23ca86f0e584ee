"""Gradients of real models, where the arithmetic should be all that counts."""

import copy
import dataclasses
import time
from collections.abc import Iterator
from functools import partial
from types import ModuleType

import jax
import torch
from torch import nn

from bench import models, peers, steps
from bench.case import (
    DEVICE,
    INDUCTOR,
    OURS,
    PLAIN,
    TORCH_FUNC,
    Case,
    Check,
    Run,
    Target,
    as_array,
    compiled,
)
from bench.peers import TORCH2JAX, Function

EXAMPLES = 64


def transformer_cases(quick: bool) -> Iterator[Case]:
    depth, width, batch, tokens = (1, 32, 2, 8) if quick else (4, 256, 8, 128)
    name = f"{depth}-layer transformer, width {width}, {batch}x{tokens} tokens"
    x = torch.randn(batch, tokens, width, device=DEVICE)
    yield _step(name, models.transformer(depth, width), x, 1.05 if DEVICE.type == "cuda" else 1.1)


def minilm_cases(quick: bool) -> Iterator[Case | Check]:
    batch, tokens = (2, 8) if quick else (8, 64)
    model, ids = models.minilm(quick), torch.randint(100, (batch, tokens), device=DEVICE)

    def first_call() -> dict[str, float]:
        start = time.perf_counter()
        steps.gradient(model, ids)[OURS]()()
        return {"seconds": time.perf_counter() - start}

    yield Check("MiniLM's first gradient call", first_call, at_most=10)
    yield _step(f"MiniLM, {batch}x{tokens} tokens", model, ids)


def resnet_cases(quick: bool) -> Iterator[Case]:
    model, x = models.resnet(quick), models.images(4, quick)
    case = _step("ResNet-50, batch 4", model, x)
    # Rounding moves activations across ReLU's corner, so no two sets of kernels agree closely.
    yield dataclasses.replace(case, tolerance=max(case.tolerance, 3 * _rounding_error(model, x)))


def _rounding_error(model: nn.Module, x: torch.Tensor) -> float:
    """How far PyTorch's own gradients are from those in float64, as a share of the largest."""
    y = torch.randn_like(model(x))

    def gradients(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        twin = copy.deepcopy(model).to(dtype)
        loss = nn.functional.mse_loss(twin(x.to(dtype)), y.to(dtype))
        return torch.autograd.grad(loss, list(twin.parameters()))

    pairs = zip(gradients(torch.float32), gradients(torch.float64), strict=True)
    return max(float((rough - exact).abs().max() / exact.abs().max()) for rough, exact in pairs)


def _step(name: str, model: nn.Module, x: torch.Tensor, bound: float = 1.1) -> Case:
    contenders = steps.gradient(model, x)
    del contenders[TORCH_FUNC]
    targets = (
        Target(PLAIN, 1 / bound),
        Target(PLAIN, 1 / 1.25, memory=True),
        Target(PLAIN, 1, of=INDUCTOR),
    )
    return Case(f"Gradient step, {name}", contenders, targets=targets)


def per_example_cases(quick: bool) -> Iterator[Case]:
    depth, width, tokens = (1, 16, 4) if quick else (2, 64, 16)
    for name, model, shape in [
        ("the MLP", models.mlp(), (32,)),
        (f"a {depth}-layer transformer", models.transformer(depth, width), (1, tokens, width)),
    ]:
        yield _per_example(name, model, torch.randn(EXAMPLES, *shape, device=DEVICE))


def _per_example(name: str, model: nn.Module, xs: torch.Tensor) -> Case:
    functional, weights = peers.with_weights_as_arguments(model)

    def gradients(library: ModuleType, function: Function) -> Function:
        grad = library.grad(lambda weights, x: (function(x, *weights) ** 2).mean())
        return library.vmap(grad, (None, 0))

    def from_jax(function: Function) -> Run:
        return compiled(gradients(jax, function), *jax.tree.map(as_array, (weights, xs)))

    options = {"depth": 1, "nondiff_argnums": (0,)}
    return Case(
        f"Per-example gradients of {name}, batch {EXAMPLES}",
        {
            TORCH_FUNC: lambda: partial(gradients(torch.func, functional), weights, xs),
            OURS: lambda: from_jax(steps.wrapped(model)),
            TORCH2JAX: lambda: from_jax(peers.torch2jax(functional, xs[0], *weights, **options)),
        },
        targets=(Target(TORCH_FUNC, 1 / 1.1),),
    )
