"""Work so small that the cost of the call itself is what counts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import torch

from bench import models, peers
from bench.case import (
    DEVICE,
    EAGER,
    INDUCTOR,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    Case,
    Run,
    Target,
    as_array,
    compiled,
)
from bench.peers import TORCH2JAX, Function
from jaxtorch_prim import make_primitive

ROWS = 256
JAX_NUMPY = "jax.numpy"


def operator_cases(quick: bool) -> Iterator[Case]:
    steps = 20 if quick else 1000
    x = torch.randn(16, device=DEVICE)

    def ours(backend: str) -> Run:
        return jax_loop(steps, make_primitive(torch.sin, backend=backend), as_array(x))

    yield Case(
        "sin of 16 floats, in a loop",
        {
            PLAIN: partial(_torch_loop, steps, torch.sin, x),
            OURS: partial(ours, "graph"),
            INDUCTOR: partial(ours, "inductor"),
            EAGER: partial(ours, "eager"),
            **_peer_loops(steps, torch.sin, x),
        },
        calls=steps,
        targets=(Target(TORCH2JAX, 2 if DEVICE.type == "cuda" else 4),),
    )


def mlp_cases(quick: bool) -> Iterator[Case]:
    steps = 5 if quick else 100
    mlp, x = models.mlp(), torch.randn(8, 32, device=DEVICE)

    def own_weights(backend: str) -> Run:
        return jax_loop(steps, make_primitive(mlp, backend=backend), as_array(x))

    def given_weights(backend: str) -> Run:
        f = make_primitive(mlp, backend=backend)
        return jax_loop(steps, lambda x, params: f.apply(params, x), as_array(x), f.params())

    functional, weights = peers.with_weights_as_arguments(mlp)
    targets = (
        Target(TORCH2JAX, 6),
        Target(PLAIN, 1),
        Target(TORCH2JAX, 1, of=EAGER),
        Target(TORCH2JAX, 6, of=INDUCTOR),
        Target(PLAIN, 2, of=INDUCTOR),
    )
    for name, ours, peer_loops in [
        ("its own weights", own_weights, _peer_loops(steps, mlp, x)),
        ("weights as arguments", given_weights, _peer_loops(steps, functional, x, *weights)),
    ]:
        yield Case(
            f"MLP 32-64-64-32, batch 8, {name}, in a loop",
            {
                PLAIN: partial(_torch_loop, steps, mlp, x),
                OURS: partial(ours, "graph"),
                INDUCTOR: partial(ours, "inductor"),
                EAGER: partial(ours, "eager"),
                TORCH_COMPILE: lambda: _torch_loop(steps, torch.compile(mlp, dynamic=False), x),
                **peer_loops,
            },
            calls=steps,
            targets=targets if ours is given_weights and DEVICE.type == "cpu" else (),
        )


def vmap_cases(quick: bool) -> Iterator[Case]:
    mlp, rows = models.mlp(), torch.randn(ROWS, 32, device=DEVICE)

    def mapped(function: Function) -> Run:
        return compiled(jax.vmap(function), as_array(rows))

    def peer(bridge: Function, **options: str) -> Run:
        return mapped(bridge(mlp, rows[0], **options))

    # A peer's best option is right only for code that takes a leading batch axis, as this does.
    vectorised = {
        f"{name}, expand_dims": partial(peer, bridge, vmap_method="expand_dims")
        for name, bridge in peers.ALL.items()
    }
    targets = Target(f"{TORCH2JAX}, default", 20), Target(f"{TORCH2JAX}, expand_dims", 1)
    yield Case(
        f"vmap of that MLP over {ROWS} rows",
        {
            PLAIN: lambda: partial(mlp, rows),
            OURS: lambda: mapped(make_primitive(mlp, backend="graph")),
            EAGER: lambda: mapped(make_primitive(mlp, backend="eager")),
            f"{TORCH2JAX}, default": partial(peer, peers.torch2jax),
            **vectorised,
        },
        targets=targets if DEVICE.type == "cpu" else (),
    )


def unjitted_cases(quick: bool) -> Iterator[Case]:
    mlp, x = models.mlp(), torch.randn(8, 32, device=DEVICE)
    sin, f, array = make_primitive(torch.sin), make_primitive(mlp), as_array(x)
    calls: list[tuple[str, Function, Run]] = [
        ("sin", torch.sin, _direct(sin, array)),
        ("that MLP, its own weights", mlp, _direct(f, array)),
        ("that MLP, weights as arguments", mlp, _direct(f.apply, f.params(), array)),
    ]
    for name, plain, ours in calls:
        yield Case(
            f"Direct call of {name}",
            {PLAIN: partial(partial, plain, x), OURS: partial(partial, ours)},
            targets=(Target(PLAIN, 1, slack=150e-6),),
        )
    yield _unjitted_gradient_case(mlp, array)


def _unjitted_gradient_case(mlp: torch.nn.Module, x: jax.Array) -> Case:
    f = make_primitive(mlp)
    names, weights = zip(*f.params().items(), strict=True)

    def ours(x: jax.Array, *weights: jax.Array) -> jax.Array:
        return f.apply(dict(zip(names, weights, strict=True)), x)

    def gradient(function: Function) -> Run:
        return _direct(jax.grad(lambda weights: function(x, *weights).sum()), weights)

    return Case(
        "jax.grad of that MLP outside jit",
        {JAX_NUMPY: partial(gradient, models.mlp_in_numpy), OURS: partial(gradient, ours)},
        targets=(Target(JAX_NUMPY, 1),),
    )


def deep_unjitted_cases(quick: bool) -> Iterator[Case]:
    """A direct call compares every layer's attributes and hooks with those of its copy."""
    layers = [torch.nn.Linear(64, 64) for _ in range(100)]
    model, x = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(8, 64, device=DEVICE)
    yield Case(
        "Direct call of 100 linear layers",
        {
            PLAIN: lambda: partial(model, x),
            OURS: lambda: _direct(make_primitive(model), as_array(x)),
        },
    )


def _direct(function: Function, *args: Any) -> Run:
    return lambda: jax.block_until_ready(function(*args))


def _torch_loop(steps: int, function: Function, start: torch.Tensor) -> Run:
    def run() -> torch.Tensor:
        x = start
        for _ in range(steps):
            x = function(x)
        return x

    return run


def jax_loop(steps: int, function: Function, *args: Any) -> Run:
    def loop(start: jax.Array, *rest: Any) -> jax.Array:
        return jax.lax.fori_loop(0, steps, lambda _, x: function(x, *rest), start)

    return compiled(loop, *args)


def _peer_loops(steps: int, function: Function, *tensors: torch.Tensor) -> dict[str, Any]:
    def build(bridge: Function) -> Run:
        return jax_loop(steps, bridge(function, *tensors), *map(as_array, tensors))

    return {name: partial(build, bridge) for name, bridge in peers.ALL.items()}
