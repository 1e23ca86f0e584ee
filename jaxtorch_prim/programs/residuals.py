"""Reverse mode without a second forward pass.

The forward program also returns what autograd saved, as ordinary results that XLA owns. The
backward program takes the primal inputs as well, and treats those residuals as a cache: whatever
is not in it, or cannot use it, is recomputed. So residuals never need tangents.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.cutting import using_residuals
from jaxtorch_prim.passes.vectorise import dependent_storages
from jaxtorch_prim.programs.derivatives import Jvp, Vjp
from jaxtorch_prim.programs.joint import JointTrace
from jaxtorch_prim.programs.program import Child, Derived, Indices, Program, pick
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.trace import Trace


def linearize(call: Program, joint: JointTrace, of: Indices) -> tuple[Program, Derived]:
    """As `Program.linearize`, for a call whose forward pass has traced."""
    everything = tuple(range(len(joint.residuals)))
    jvp = call.derive(Jvp, joint.wrt, of).derive(WithResiduals, joint, everything)
    forward = call.derive(Forward, joint) if everything else call
    return forward, Derived(jvp, tuple(range(len(call.inputs) + len(everything))))


class Forward(Child):
    """A call's outputs, followed by the residuals for its derivative."""

    def __init__(self, call: Program, joint: JointTrace) -> None:
        super().__init__(call, f"forward({call.label})", call.inputs, joint.forward.outputs or ())
        self._joint = joint

    def _make_trace(self, device_type: str) -> Trace:
        is_own = device_type == self.origin.device_type
        return self._joint.forward if is_own else super()._make_trace(device_type)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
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

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        return self.parent.outputs_with_tangents(wrt)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        return self.parent.jvp(wrt, of)

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        return self.parent.transpose(linear, of)

    def unbatched_residuals(self, batched: Indices) -> Indices:
        graph = self.trace().require_graph()
        dependent = dependent_storages(graph, batched)
        residuals = range(len(self.parent.outputs), len(self.outputs))
        return tuple(i for i in residuals if graph.outputs[i].storage not in dependent)


class WithResiduals(Child):
    """A JVP or VJP that takes some of a joint trace's residuals after its primal inputs."""

    parent: Jvp | Vjp

    def __init__(self, derivative: Jvp | Vjp, joint: JointTrace, taken: Indices) -> None:
        self.joint, self.taken = joint, taken
        self._first = first = derivative.primal_count
        residuals = [Spec.of(joint.residuals[i].passed) for i in taken]
        inputs = (*derivative.inputs[:first], *residuals, *derivative.inputs[first:])
        super().__init__(derivative, derivative.label, inputs, derivative.outputs)
        self.residual_inputs = tuple(range(first, first + len(taken)))
        self.linear_inputs = tuple(range(first + len(taken), len(inputs)))
        self._plain = self._without_residuals(range(len(inputs)))

    def _without_residuals(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return (*items[: self._first], *items[self._first + len(self.taken) :])

    def _in_parent(self, indices: Indices) -> Indices:
        return tuple(i if i < self._first else i - len(self.taken) for i in indices)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return self.parent(guard, self._without_residuals(tensors))

    def _make_trace(self, device_type: str) -> Trace:
        is_own = device_type == self.origin.device_type
        trace, found = (
            self.joint.backward(self.parent) if is_own else (self.parent.trace(device_type), {})
        )
        residuals = pick(self.joint.residuals, self.taken)
        return trace.rewritten(lambda graph: using_residuals(graph, self._first, residuals, found))

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        inner = self.parent.jvp(self._in_parent(wrt), of)
        return Derived(inner.program, pick(self._plain, inner.kept))

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        inner = self.parent.transpose(self._in_parent(linear), of)
        if min(linear) < self._first:
            return Derived(inner.program, pick(self._plain, inner.kept))
        taken = self._useful(inner.program)
        kept = (*range(self._first), *pick(self.residual_inputs, taken))
        return Derived(
            inner.program.derive(WithResiduals, self.joint, pick(self.taken, taken)), kept
        )

    def _useful(self, derivative: Program) -> Indices:
        """Returns the residuals that it would read. JAX drops the others from the forward pass."""
        everything = derivative.derive(WithResiduals, self.joint, self.taken)
        if (graph := everything.trace().graph) is None:
            return ()
        used = {value for node in graph.nodes for value in node.operands}.union(graph.outputs)
        return tuple(n for n, i in enumerate(self.residual_inputs) if graph.inputs[i] in used)
