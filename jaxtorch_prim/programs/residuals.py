"""Reverse mode without a second forward pass.

The forward program also returns what autograd saved, as ordinary results that XLA owns, or a ticket
for autograd's tape. The backward program takes the primal inputs as well, and treats the residuals
as a cache: whatever is not in it, or cannot use it, is recomputed. So they never need tangents.
"""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.autograd.tapes import Tape, Tapes
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched, may_run_unwatched
from jaxtorch_prim.ir.graph import Graph, Node
from jaxtorch_prim.ir.kinds import Assume
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.comparing import also_computed_by
from jaxtorch_prim.passes.cutting import using_residuals
from jaxtorch_prim.passes.dependence import dependent_storages
from jaxtorch_prim.passes.tickets import TICKET, checking_ticket, with_blank_ticket
from jaxtorch_prim.programs.derivatives import Jvp, Vjp
from jaxtorch_prim.programs.joint import JointTrace
from jaxtorch_prim.programs.program import Bare, Child, Derived, Indices, Program, pick
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.trace import Trace


@dataclasses.dataclass(frozen=True, eq=False)
class Handover:
    """What a forward pass leaves for its backward pass: a graph's residuals, a ticket, or both."""

    wrt: Indices
    joint: JointTrace | None
    tapes: Tapes | None
    # What graphs keep for a ticket, as the Python keeps tapes.
    kept: Tapes = dataclasses.field(default_factory=lambda: Tapes(room=1))
    # Set once a backward pass is known to run the Python in every call, and so to want tapes.
    backward_lacks_graph: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def specs(self) -> list[Spec]:
        """The ticket comes last."""
        saved = [Spec.of(r.passed) for r in self.joint.residuals] if self.joint else []
        return [*saved, TICKET] if self.tapes else saved


def linearize(call: Program, handover: Handover, of: Indices) -> tuple[Program, Derived]:
    """As `Program.linearize`."""
    everything = tuple(range(len(handover.specs)))
    jvp = call.derive(Jvp, handover.wrt, of).derive(WithResiduals, handover, everything)
    forward = call.derive(Forward, handover) if everything else call
    return forward, Derived(jvp, tuple(range(len(call.inputs) + len(everything))))


class Forward(Child):
    """A call's outputs, followed by the residuals for its derivative."""

    def __init__(self, call: Program, handover: Handover) -> None:
        outputs = *call.outputs, *handover.specs
        super().__init__(call, f"forward({call.label})", call.inputs, outputs)
        self._handover, self.has_guessed_shapes = handover, call.has_guessed_shapes
        self.copied_inputs, names = call.copied_inputs, self.origin.layout.weight_names
        self._weights = {i: names[i] for i in handover.wrt if i < len(names)}
        self._names = frozenset(self._weights.values())
        self._arguments = tuple(i for i in handover.wrt if i >= len(names))

    def _make_trace(self, device_type: str) -> Trace:
        if (joint := self._handover.joint) is None:
            return _without_graph(self.parent.trace(device_type))
        is_own = device_type == self.origin.device_type
        if not is_own:
            return super()._make_trace(device_type)
        return joint.forward.rewritten(with_blank_ticket) if self._handover.tapes else joint.forward

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        tapes, tape = self._handover.tapes, None
        if tapes and tapes.has_room and isinstance(guard, Unwatched):
            tape = self._taped(guard, tensors)
            outputs = tape.outputs
        else:
            outputs = self.parent(guard, tensors)
        # A backward pass ignores these, on another device type and after an eager forward pass.
        fillers = [
            torch.zeros((), dtype=getattr(torch, spec.dtype), device=guard.device).expand(
                spec.shape
            )
            for spec in self.outputs[len(outputs) : len(self.outputs) - bool(tapes)]
        ]
        if not tapes:
            return [*outputs, *fillers]
        if isinstance(guard, Recorder):
            return [*outputs, *fillers, torch.zeros(2, dtype=torch.int32, device=guard.device)]
        return [*outputs, *fillers, tapes.keep(tape, guard.device)]

    def _taped(self, guard: Unwatched, tensors: Tensors) -> Tape:
        wrt = self._handover.wrt
        if guard.borrows_inputs:
            wrt, guard.differentiated = self._arguments, self._names
        primals = tracked(guard, tensors, wrt)
        outputs = self.parent(guard, primals)
        leaves, loan, guard.loan = {i: primals[i] for i in wrt}, guard.loan, None
        if loan is not None and guard.borrows_inputs:
            leaves |= {i: loan.leaves[name] for i, name in self._weights.items()}
        guard.note_hooks()
        captured = self.origin.versions.tensors
        return Tape(leaves, outputs, loan, guard.device, captured, guard.has_hooks)

    def bare(self) -> Bare:
        count, handover = len(self.parent.outputs), self._handover
        outputs = (*range(count), *[None] * len(handover.specs))
        program = self.parent.derive(UnderAutograd, handover.wrt)
        return Bare(
            program,
            tuple(range(len(self.inputs))),
            outputs,
            handover,
            len(outputs) - 1 if handover.tapes else None,
        )

    def select(self, keep: Indices) -> Program:
        if self._handover.tapes and max(keep, default=0) < len(self.parent.outputs):
            return self.parent.select(keep)
        return super().select(keep)

    def describe_output(self, position: int) -> str:
        if position < len(self.parent.outputs):
            return self.parent.describe_output(position)
        return "a value saved for the backward pass"

    def outputs_with_tangents(self, wrt: Indices) -> Indices:
        return self.parent.outputs_with_tangents(wrt)

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        return self.parent.jvp(wrt, of)

    def jvp_from_results(self, wrt: Indices, of: Indices) -> Derived:
        jvp, taken = self.jvp(wrt, of), tuple(range(len(self._handover.specs)))
        if self._handover.tapes:
            return jvp
        first = len(self.inputs) + len(self.parent.outputs)
        kept = (*jvp.kept, *(first + i for i in taken))
        return Derived(jvp.program.derive(WithResiduals, self._handover, taken), kept)

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        return self.parent.transpose(linear, of)

    def unbatched_residuals(self, batched: Indices) -> Indices:
        if self._handover.tapes:
            return ()
        graph = self.trace().require_graph()
        dependent = dependent_storages(graph, batched)
        residuals = range(len(self.parent.outputs), len(self.outputs))
        return tuple(i for i in residuals if graph.outputs[i].storage not in dependent)


class UnderAutograd(Child):
    """A call that runs just the operators that the forward part of its derivative does."""

    is_first_order = True

    def __init__(self, call: Program, wrt: Indices) -> None:
        super().__init__(call, call.label, call.inputs, call.outputs)
        self._wrt = wrt

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return self.parent(guard, tracked(guard, tensors, self._wrt))


class WithResiduals(Child):
    """A JVP or VJP that takes some of a handover's residuals after its primal inputs."""

    parent: Jvp | Vjp

    def __init__(self, derivative: Jvp | Vjp, handover: Handover, taken: Indices) -> None:
        self.handover, self.taken = handover, taken
        self._first = first = derivative.primal_count
        residuals = pick(handover.specs, taken)
        inputs = (*derivative.inputs[:first], *residuals, *derivative.inputs[first:])
        super().__init__(derivative, derivative.label, inputs, derivative.outputs)
        self.residual_inputs = tuple(range(first, first + len(taken)))
        self.linear_inputs = tuple(range(first + len(taken), len(inputs)))
        self._plain = self._without_residuals(range(len(inputs)))
        self.tapes = handover.tapes if derivative.parent is self.root else None
        if self.tapes:
            self.copied_inputs = tuple(range(first + len(taken)))

    def _without_residuals(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return (*items[: self._first], *items[self._first + len(self.taken) :])

    def _in_parent(self, indices: Indices) -> Indices:
        return tuple(i if i < self._first else i - len(self.taken) for i in indices)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        if self.tapes is None:
            return self.parent(guard, self._without_residuals(tensors))
        vjp, first_vector = self.parent, self._first + len(self.taken)
        primals, vectors = tensors[: self._first], tensors[first_vector:]
        tape = self.tapes.take(tensors[first_vector - 1])
        if isinstance(guard, Unwatched):
            if tape is not None and not guard.facts.uses_own_jvp:
                tape.resume(guard)
                leaves, outputs = [tape.leaves[i] for i in vjp.wrt], pick(tape.outputs, vjp.of)
                return vjp.from_forward(guard, leaves, outputs, vectors, False)
            if guard.borrows_inputs:
                primals, guard.borrows_inputs = [tensor.clone() for tensor in primals], False
        gradients = vjp(guard, [*primals, *vectors])
        if tape is None and may_run_unwatched(guard.facts):
            self.tapes.note_miss()
        return gradients

    def _make_trace(self, device_type: str) -> Trace:
        if (joint := self.handover.joint) is None:
            return _without_graph(self.root.trace(device_type))
        is_own = device_type == self.origin.device_type
        trace, found = (
            joint.backward(self.parent) if is_own else (self.parent.trace(device_type), {})
        )
        has_ticket = self.handover.tapes is not None
        residuals = pick(joint.residuals, self.taken[: len(self.taken) - has_ticket])

        def rewrite(graph: Graph) -> Graph:
            if not has_ticket:
                return using_residuals(graph, self._first, residuals, found)
            # A blank ticket shows that the forward graph has checked these already.
            checked = {node.op for node in joint.forward.require_graph().nodes if node.is_check}
            nodes = [n for n in graph.nodes if not (isinstance(n.op, Assume) and n.op in checked)]
            graph = dataclasses.replace(graph, nodes=nodes)
            graph = using_residuals(graph, self._first, residuals, found)
            return checking_ticket(graph, self._first + len(residuals))

        return trace.rewritten(rewrite)

    def bare(self) -> Bare:
        ticket = self.residual_inputs[-1] if self.handover.tapes else None
        outputs = tuple(range(len(self.outputs)))
        return Bare(self.parent, self._plain, outputs, self.handover, ticket)

    def repeated(self) -> list[Node] | None:
        """Returns the forward pass's work that its graph does again, or None if it has no graph."""
        joint, graph = self.handover.joint, self.trace().graph
        if joint is None or graph is None:
            return None
        whole = joint.backward(self.parent).trace.require_graph()
        forward = also_computed_by(whole, joint.forward.require_graph()).keys()
        return [node for node in graph.nodes if not forward.isdisjoint(node.allocations)]

    def jvp(self, wrt: Indices, of: Indices) -> Derived:
        inner = self.parent.jvp(self._in_parent(wrt), of)
        kept = pick(self._plain, inner.kept)
        # A forward pass that has to run for its shapes may as well leave a tape.
        wants_tape = self.handover.joint is None and self.root.has_guessed_shapes
        if (self.handover.tapes and not wants_tape) or not self.taken:
            return Derived(inner.program, kept)
        higher = inner.program.derive(WithResiduals, self.handover, self.taken)
        return Derived(higher, kept + self.residual_inputs)

    def transpose(self, linear: Indices, of: Indices) -> Derived:
        inner = self.parent.transpose(self._in_parent(linear), of)
        if min(linear) < self._first:
            return Derived(inner.program, pick(self._plain, inner.kept))
        taken = self._useful(inner.program)
        kept = (*range(self._first), *pick(self.residual_inputs, taken))
        return Derived(
            inner.program.derive(WithResiduals, self.handover, pick(self.taken, taken)), kept
        )

    def _useful(self, derivative: Program) -> Indices:
        """Returns the residuals that it would read. JAX drops the others from the forward pass."""
        ticket = (len(self.taken) - 1,) if self.handover.tapes else ()
        everything = derivative.derive(WithResiduals, self.handover, self.taken)
        if self.handover.joint is None or (graph := everything.trace().graph) is None:
            return ticket
        used = {value for node in graph.nodes for value in node.operands}.union(graph.outputs)
        return tuple(n for n, i in enumerate(self.residual_inputs) if graph.inputs[i] in used)


def _without_graph(call: Trace) -> Trace:
    obstacle = call.obstacle or "it does not trace once its inputs require gradients"
    return dataclasses.replace(call, graph=None, obstacle=obstacle)
