"""Code that reads values: branches, masks and neighbour lists."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import torch
from torch import nn

from bench import memory, models, steps, workloads
from bench.case import (
    DEVICE,
    EAGER,
    OURS,
    PLAIN,
    Case,
    Check,
    Run,
    Target,
    as_array,
    compiled,
)
from bench.peers import TORCH2JAX
from bench.scientific import Workload
from bench.suites.calls import jax_loop
from jaxtorch_prim import make_primitive

NO_BRANCH = "the same without the branch"


class _Checked(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.isnan().any():
            x = x.nan_to_num()
        return super().forward(x)


def branch_cases(quick: bool) -> Iterator[Case]:
    mlp, count = models.mlp(), 5 if quick else 100
    assert isinstance(mlp, nn.Sequential)
    x, rows = as_array(torch.randn(8, 32)), as_array(torch.randn(64, 32))

    def loop(model: nn.Module) -> Run:
        f = make_primitive(model)
        return jax_loop(count, lambda x, params: f.apply(params, x), x, f.params())

    def per_example(model: nn.Module) -> Run:
        f = make_primitive(model)
        gradient = jax.grad(lambda params, row: (f.apply(params, row) ** 2).mean())
        return compiled(jax.vmap(gradient, (None, 0)), f.params(), rows)

    for name, build, calls in [
        ("The MLP with one branch, in a loop", loop, count),
        ("Its per-example gradients, 64 rows", per_example, 1),
    ]:
        contenders = {NO_BRANCH: partial(build, mlp), OURS: partial(build, _Checked(*mlp))}
        yield Case(name, contenders, calls, targets=(Target(NO_BRANCH, 1 / 1.5),))


def minilm_branch_cases(quick: bool) -> Iterator[Case]:
    """So few tokens that any cost of checking the model's Python objects would show."""
    model, ids = models.minilm(quick), as_array(torch.arange(1, 17)[None])

    def checked(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
        return model(ids.clamp(min=0) if (ids < 0).any() else ids)

    def call(method: Callable[..., Any] | None) -> Run:
        f = make_primitive(model, method=method)
        return compiled(f.apply, f.params(), ids)

    yield Case(
        "MiniLM with one branch, 16 tokens",
        {NO_BRANCH: partial(call, None), OURS: partial(call, checked)},
        targets=(Target(NO_BRANCH, 1 / 1.05),),
    )


def eager_cases(quick: bool) -> Iterator[Case | Check]:
    for width, depth, batch, tokens in (
        [(16, 1, 2, 4)] if quick else [(64, 2, 8, 32), (256, 4, 8, 128)]
    ):
        x = torch.randn(batch, tokens, width, device=DEVICE)
        found = steps.gradient(models.transformer(depth, width), x)
        yield Case(
            f"Eager gradient step, {depth} layers of width {width}, {batch}x{tokens} tokens",
            {name: found[name] for name in (PLAIN, OURS, EAGER, TORCH2JAX, *steps.COMPILERS)},
            targets=(Target(PLAIN, 1 / 1.15, of=EAGER),),
            is_apart=True,
        )
    count = 100 if quick else 10_000
    yield Check(f"{count:,} pullbacks that are never called", partial(_growth, count), at_most=20)


def _growth(count: int) -> dict[str, float]:
    f, x = make_primitive(models.mlp(), backend="eager"), as_array(torch.randn(256, 32))
    forward = jax.jit(lambda params: jax.vjp(lambda params: f.apply(params, x), params))
    params = f.params()
    for _ in range(3):
        y, pullback = forward(params)
        jax.block_until_ready(pullback(y))

    def run() -> None:
        for _ in range(count):
            jax.block_until_ready(forward(params))

    return {"MB of growth": memory.peak(run, repeats=1) / 1e6}


def library_cases(make: Callable[[bool], Workload], bound: float, quick: bool) -> Iterator[Case]:
    """`bound` is over PyTorch's time."""
    work = make(quick)
    ways = workloads.gradient(work)
    yield Case(
        f"Gradient step, {work.name}",
        {name: ways[name] for name in (PLAIN, OURS, TORCH2JAX, *steps.COMPILERS)},
        calls=workloads.BATCHES,
        targets=(Target(PLAIN, 1 / bound), Target(TORCH2JAX, 1)),
        is_apart=True,
    )
