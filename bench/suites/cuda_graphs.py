"""What a call costs the host on CUDA, with and without CUDA graphs."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import jax
import torch
from torch import nn

from bench import models, steps
from bench.case import (
    DEVICE,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    Case,
    Check,
    Run,
    Target,
    as_array,
    compiled,
)
from jaxtorch_prim import make_primitive

GRAPHS = f"{OURS}, CUDA graphs"
_CALLS = 100


def _with_graphs(build: Callable[[], Run], setting: str) -> Run:
    """The setting is read when a call is lowered."""
    with mock.patch.dict(os.environ, JAXTORCH_PRIM_CUDA_GRAPHS=setting):
        run = build()
        for _ in range(4):
            run()
    return run


def host_cases(quick: bool) -> Iterator[Check]:
    """These read no value, so they also run on the stand-in driver."""
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)
    mlp, x = (
        nn.Sequential(*layers).to(DEVICE).requires_grad_(False),
        torch.ones(8, 32, device=DEVICE),
    )

    def plain() -> None:
        for _ in range(_CALLS):
            mlp(x)
        torch.cuda.synchronize()

    def loop(has_own_weights: bool) -> Run:
        f = make_primitive(mlp)
        params = {} if has_own_weights else f.params()

        def run(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
            call = f if has_own_weights else partial(f.apply, params)
            return jax.lax.fori_loop(0, _CALLS, lambda _, x: call(x), x)

        return compiled(run, params, as_array(x))

    def ratios() -> dict[str, float]:
        runs: dict[str, Run] = {PLAIN: plain}
        for name, is_own in ("its own weights", True), ("weights as arguments", False):
            runs[name] = _with_graphs(partial(loop, is_own), "0")
            runs[f"{name}, CUDA graphs"] = _with_graphs(partial(loop, is_own), "1")
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for name in [*runs] * (3 if quick else 200):
            start = time.perf_counter()
            runs[name]()
            samples[name].append(time.perf_counter() - start)
        theirs = statistics.median(samples.pop(PLAIN))
        return {name: statistics.median(taken) / theirs for name, taken in samples.items()}

    yield Check("A two-layer MLP in a loop, time over plain PyTorch's", ratios, at_most=1.5)


def step_cases(quick: bool) -> Iterator[Case]:
    for depth, width in [(1, 32)] if quick else [(2, 64), (6, 256), (12, 768)]:
        x = torch.randn(8, 128, width, device=DEVICE)
        ways = steps.gradient(models.transformer(depth, width), x)
        yield Case(
            f"Gradient step, {depth}-layer transformer, width {width}",
            {
                PLAIN: ways[PLAIN],
                OURS: partial(_with_graphs, ways[OURS], "0"),
                GRAPHS: partial(_with_graphs, ways[OURS], "1"),
                TORCH_COMPILE: ways[TORCH_COMPILE],
            },
            targets=(Target(OURS, 1, of=GRAPHS),),
        )
