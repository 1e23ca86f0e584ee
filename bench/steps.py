"""A model's forward pass and its gradient step, set up in each of the ways that are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from torch import nn

from bench import peers, translators
from bench.case import (
    EAGER,
    INDUCTOR,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    TORCH_FUNC,
    Run,
    as_array,
    compiled,
)
from bench.peers import TORCH2JAX, Function
from jaxtorch_prim import make_primitive

Contenders = dict[str, Callable[[], Run]]

# The peers that compile a step.
COMPILERS = (TORCH_COMPILE, *translators.ALL)


def wrapped(model: nn.Module, backend: str = "graph") -> Function:
    """A JAX function of the input and then the parameters."""
    return _by_position(model, make_primitive(model, backend=backend).apply)


def translated(model: nn.Module, set_up: Callable[[Function], Run]) -> Contenders:
    """torchax and tojax. `set_up` gets a function like that of `wrapped`."""
    return translators.contenders(model, lambda apply: set_up(_by_position(model, apply)))


def _by_position(model: nn.Module, apply: Function) -> Function:
    names = [name for name, _ in model.named_parameters()]
    return lambda x, *values: apply(dict(zip(names, values, strict=True)), x)


def forward(model: nn.Module, x: torch.Tensor) -> Contenders:
    functional, weights = peers.with_weights_as_arguments(model)

    def run(function: Function) -> Run:
        return compiled(function, *map(as_array, (x, *weights)))

    def peer(bridge: Function) -> Run:
        return run(bridge(functional, x, *weights))

    return {
        PLAIN: lambda: partial(torch.no_grad()(model), x),
        OURS: lambda: run(wrapped(model)),
        TORCH_FUNC: lambda: partial(functional, x, *weights),
        **{name: partial(peer, bridge) for name, bridge in peers.ALL.items()},
    }


def gradient(model: nn.Module, x: torch.Tensor) -> Contenders:
    """The mean squared error against random targets, and its gradient in every parameter."""
    functional, weights = peers.with_weights_as_arguments(model.requires_grad_())
    parameters, y = list(model.parameters()), torch.randn_like(torch.no_grad()(model)(x))

    def torch_loss() -> torch.Tensor:
        return nn.functional.mse_loss(model(x), y)

    def plain(compute_loss: Function) -> Any:
        loss = compute_loss()
        return loss, list(torch.autograd.grad(loss, parameters))

    def functional_loss(weights: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(functional(x, *weights), y)

    def step(function: Function) -> Run:
        def loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
            return ((function(x, *weights) - y) ** 2).mean()

        return compiled(jax.value_and_grad(loss), *jax.tree.map(as_array, (weights, x, y)))

    def callback(bridge: Function) -> Run:
        return step(peers.differentiable(bridge, functional, x, *weights))

    def torch2jax() -> Run:
        return step(peers.torch2jax(functional, x, *weights, depth=1, nondiff_argnums=(0,)))

    return {
        PLAIN: lambda: partial(plain, torch_loss),
        OURS: lambda: step(wrapped(model)),
        INDUCTOR: lambda: step(wrapped(model, "inductor")),
        EAGER: lambda: step(wrapped(model, "eager")),
        TORCH_COMPILE: lambda: partial(plain, peers.torch_compile(torch_loss)),
        TORCH_FUNC: lambda: lambda: torch.func.grad_and_value(functional_loss)(weights)[::-1],
        TORCH2JAX: torch2jax,
        **{name: partial(callback, bridge) for name, bridge in peers.CALLBACKS.items()},
        **translated(model, step),
    }
