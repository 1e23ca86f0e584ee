"""A workload's gradient step, set up in each of the ways that are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch

from bench import peers, translators
from bench.case import (
    FASTEST,
    INDUCTOR,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    XLA,
    Run,
    Unavailable,
    as_array,
)
from bench.peers import TORCH2JAX, Function
from bench.scientific import Workload
from jaxtorch_prim import make_primitive
from jaxtorch_prim.errors import TracingError

# How many batches of data a run goes through.
BATCHES = 4


def gradient(work: Workload, *, sizes_vary: bool = True) -> dict[str, Callable[[], Run]]:
    """The value and the gradient, on other data in each call."""
    model, batches = work.model, [work.draw() for _ in range(BATCHES)]
    named = {} if work.in_positions else dict(model.named_parameters())
    weights = [tensor.detach() for tensor in named.values()]
    precision = partial(jax.enable_x64, batches[0][0].dtype == torch.float64)

    def plain(model: Function, first: torch.Tensor, *rest: torch.Tensor) -> Any:
        first = first.detach().requires_grad_(work.in_positions)
        loss = model(first, *rest)
        return loss.detach(), torch.autograd.grad(loss, [*named.values()] or first)

    def from_torch(model: Function) -> Run:
        return lambda: [plain(model, *batch) for batch in batches]

    def from_jax(function: Function) -> Run:
        """`function` takes the weights, and then the data."""
        step = jax.jit(jax.value_and_grad(function, tuple(range(len(weights) or 1))))
        with precision():
            arrays = [*map(as_array, weights)]
            calls = [(*arrays, *map(as_array, batch)) for batch in batches]

        def run() -> Any:
            with precision():
                return [jax.block_until_ready(step(*args)) for args in calls]

        return run

    def from_apply(apply: Function) -> Run:
        return from_jax(lambda *a: apply(dict(zip(named, a, strict=False)), *a[len(named) :]))

    def ours(backend: str) -> Run:
        return from_apply(make_primitive(model, backend=backend, example_args=work.draw()).apply)

    def needing_a_graph(backend: str) -> Run:
        run = ours(backend)
        try:
            run()
        except TracingError:
            raise Unavailable("it takes no code that branches") from None
        return run

    def functional(*tensors: torch.Tensor) -> torch.Tensor:
        data = [t if t.is_floating_point() else t.long() for t in tensors[len(named) :]]
        given = dict(zip(named, tensors, strict=False))
        return torch.func.functional_call(model, given, (*data,)) if given else model(*data)

    def torch2jax() -> Run:
        examples = [t if t.is_floating_point() else t.int() for t in (*weights, *batches[0])]
        fixed = tuple(range(len(weights) or 1, len(examples)))
        # With torch.func's VJP, its default, it is slower or fails.
        options = {"depth": 1, "nondiff_argnums": fixed or None, "use_torch_vjp": False}
        return from_jax(peers.torch2jax(functional, *examples, **options))

    return {
        PLAIN: partial(from_torch, model),
        OURS: partial(ours, "auto"),
        FASTEST: partial(ours, "fastest"),
        XLA: partial(needing_a_graph, "xla"),
        INDUCTOR: partial(needing_a_graph, "inductor"),
        TORCH_COMPILE: lambda: from_torch(peers.torch_compile(model, sizes_vary=sizes_vary)),
        TORCH2JAX: torch2jax,
        **translators.contenders(model, from_apply),
    }
