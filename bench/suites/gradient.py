"""Gradients of real models, where the arithmetic should be all that counts."""

import copy
import time
from collections.abc import Callable, Collection, Iterator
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
    TORCH_COMPILE,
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
    yield step_case(name, models.transformer(depth, width), x, 1)


def minilm_cases(quick: bool) -> Iterator[Case | Check]:
    batch, tokens = (2, 8) if quick else (8, 64)
    model, ids = models.minilm(quick), torch.randint(100, (batch, tokens), device=DEVICE)

    def first_call() -> dict[str, float]:
        start = time.perf_counter()
        steps.gradient(model, ids)[OURS]()()
        return {"seconds": time.perf_counter() - start}

    yield Check("MiniLM's first gradient call", first_call, at_most=10)
    yield step_case(f"MiniLM, {batch}x{tokens} tokens", model, ids, 1)


def resnet_cases(quick: bool) -> Iterator[Case]:
    model, x = models.resnet(quick), models.images(4, quick)
    yield step_case(
        "ResNet-50, batch 4", model, x, 1.03, None, partial(rounding_tolerance, model, x)
    )


def rounding_tolerance(model: nn.Module, x: torch.Tensor) -> float:
    """Three times as far as PyTorch's own gradients are from those in float64.

    Rounding moves activations across ReLU's corner, so no two sets of kernels agree closely.
    """
    y = torch.randn_like(model(x))

    def gradients(dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        twin = copy.deepcopy(model).to(dtype)
        loss = nn.functional.mse_loss(twin(x.to(dtype)), y.to(dtype))
        return torch.autograd.grad(loss, list(twin.parameters()))

    pairs = zip(gradients(torch.float32), gradients(torch.float64), strict=True)
    errors = (float((rough - exact).abs().max() / exact.abs().max()) for rough, exact in pairs)
    return max(1e-4, 3 * max(errors))


def step_case(
    name: str,
    model: nn.Module,
    x: torch.Tensor,
    bound: float,
    only: Collection[str] | None = None,
    tolerance: float | Callable[[], float] = 1e-4,
) -> Case:
    """`bound` is on our time over plain PyTorch's. `only` names the contenders to keep."""
    ways = steps.gradient(model, x)
    contenders = {n: way for n, way in ways.items() if n in (only or ways) and n != TORCH_FUNC}
    targets = [Target(PLAIN, 1 / bound), Target(PLAIN, 1 / 1.05, memory=True)]
    if INDUCTOR in contenders:
        targets += Target(PLAIN, 1 / 0.8, of=INDUCTOR), Target(TORCH_COMPILE, 1, of=INDUCTOR)
    name = f"Gradient step, {name}"
    return Case(name, contenders, targets=tuple(targets), tolerance=tolerance, is_apart=True)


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

    in_torch = gradients(torch.func, functional)
    options = {"depth": 1, "nondiff_argnums": (0,)}
    return Case(
        f"Per-example gradients of {name}, batch {EXAMPLES}",
        {
            TORCH_FUNC: lambda: partial(in_torch, weights, xs),
            OURS: lambda: from_jax(steps.wrapped(model)),
            TORCH_COMPILE: lambda: partial(peers.torch_compile(in_torch), weights, xs),
            TORCH2JAX: lambda: from_jax(peers.torch2jax(functional, xs[0], *weights, **options)),
            **steps.translated(model, from_jax),
        },
        targets=(Target(TORCH_FUNC, 1 / 1.1),),
        is_apart=True,
    )
