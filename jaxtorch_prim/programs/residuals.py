"""Reverse mode without a second forward pass.

The forward program also returns what autograd saved, as ordinary results that XLA owns. The
backward program takes the primal inputs as well, and treats those residuals as a cache: whatever
is not in it, or cannot use it, is recomputed. So residuals never need tangents.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.derivatives import Jvp, Vjp
from jaxtorch_prim.programs.graphs import caching
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.graphs.recorder import Recorder
from jaxtorch_prim.programs.graphs.vectorise import dependent_storages
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.program import Child, Derived, Indices, Program, Tensors, pick
from jaxtorch_prim.programs.pullback import tracked
from jaxtorch_prim.programs.spec import Spec


def linearize(call: Program, wrt: Indices, of: Indices) -> tuple[Program, Derived] | None:
    """None where there is nothing to save, or no graph to save it from."""
    options = call.source.options
    # With the other vmap methods, the code itself sees the batch axis and saves other tensors.
    if options.backend == "eager" or options.vmap_method in ("expand_dims", "broadcast_all"):
        return None
    try:
        call.graph(call.source.device_type)
        forward: Forward = call.derive(Forward, wrt)
    except TracingError:
        return None
    if not forward.residuals:
        return None
    everything = tuple(range(len(forward.residuals)))
    jvp = call.derive(Jvp, wrt, of).derive(Cached, forward, everything)
    return forward, Derived(jvp, tuple(range(len(call.inputs) + len(everything))))


class Forward(Child):
    """A call's outputs, followed by the residuals for its derivative in `wrt`."""

    def __init__(self, call: Program, wrt: Indices) -> None:
        def run(recorder: Recorder, tensors: Tensors) -> Tensors:
            saved: list[torch.Tensor] = []

            def note(tensor: torch.Tensor) -> torch.Tensor:
                saved.append(tensor.detach())
                return saved[-1]

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                outputs = call(recorder, tracked(recorder, tensors, wrt))
            return [*outputs, *saved]

        device_type = call.source.device_type
        recorded = tracing.record(call.source, device_type, call.inputs, run)
        graph, self.residuals = caching.with_residuals(recorded, len(call.outputs))
        super().__init__(
            call, f"forward({call.label})", call.inputs, [*map(Spec.of, graph.outputs)]
        )
        self._graphs[device_type] = graph

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        # Reached only on another device type, where the backward pass ignores residuals.
        outputs = self.parent(guard, tensors)
        fillers = (
            torch.full((), math.nan if spec.is_inexact else 0, device=guard.device)
            .to(getattr(torch, spec.dtype))
            .expand(spec.shape)
            for spec in self.outputs[len(outputs) :]
        )
        return [*outputs, *fillers]

    def describe_output(self, position: int) -> str:
        if position < len(self.parent.outputs):
            return self.parent.describe_output(position)
        return "a value saved for the backward pass"

    def responsive(self, wrt: Indices) -> Indices:
        return self.parent.responsive(wrt)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        return self.parent.jvp(wrt, of)

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        return self.parent.transpose(linear, of)

    def unaffected_caches(self, batched: Indices) -> Indices:
        graph = self.graph(self.source.device_type)
        dependent = dependent_storages(graph, batched)
        residuals = range(len(self.parent.outputs), len(self.outputs))
        return tuple(i for i in residuals if graph.outputs[i].storage not in dependent)


class Cached(Child):
    """A JVP or VJP that takes some of a forward program's residuals after its primal inputs."""

    parent: Jvp | Vjp

    def __init__(self, derivative: Jvp | Vjp, forward: Forward, taken: Indices) -> None:
        self.forward, self.taken = forward, taken
        self._first = first = derivative.primal_count
        residuals = pick(forward.outputs[len(forward.parent.outputs) :], taken)
        inputs = (*derivative.inputs[:first], *residuals, *derivative.inputs[first:])
        super().__init__(derivative, derivative.label, inputs, derivative.outputs)
        self.cache_inputs = tuple(range(first, first + len(taken)))
        self.linear_inputs = tuple(range(first + len(taken), len(inputs)))
        self._plain = self._without_cache(range(len(inputs)))

    def _without_cache(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return (*items[: self._first], *items[self._first + len(self.taken) :])

    def _in_parent(self, indices: Indices) -> Indices:
        return tuple(i if i < self._first else i - len(self.taken) for i in indices)

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        return self.parent(guard, self._without_cache(tensors))

    def _build_graph(self, device_type: str) -> Graph:
        graph = self.parent.graph(device_type)
        residuals = pick(self.forward.residuals, self.taken)
        usable = device_type == self.source.device_type
        return caching.using_residuals(graph, self._first, residuals, usable)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        inner = self.parent.jvp(self._in_parent(wrt), of)
        return Derived(inner.program, pick(self._plain, inner.kept))

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        inner = self.parent.transpose(self._in_parent(linear), of)
        if min(linear) < self._first:
            return Derived(inner.program, pick(self._plain, inner.kept))
        taken = self._useful(inner.program)
        kept = (*range(self._first), *pick(self.cache_inputs, taken))
        return Derived(inner.program.derive(Cached, self.forward, pick(self.taken, taken)), kept)

    def _useful(self, derivative: Program) -> Indices:
        """Which of the residuals it would read. JAX then drops the others from the forward pass."""
        everything = derivative.derive(Cached, self.forward, self.taken)
        try:
            graph = everything.graph(self.source.device_type)
        except TracingError:
            return ()
        used = {value for node in graph.nodes for value in node.operands}.union(graph.outputs)
        return tuple(n for n, i in enumerate(self.cache_inputs) if graph.inputs[i] in used)
