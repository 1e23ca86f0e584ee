"""Records a call's forward and backward passes in one run of the user's code.

JAX asks for the forward pass first, and only later says which cotangents there are. So the forward
recording stays open, with autograd's graph of fake tensors, and the backward pass continues it. A
value in one is then the very same Value in the other.
"""

import dataclasses
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_tensors import write_count
from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.guard.facts import NO_FACTS, Facts, with_discoveries
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph, Value
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.passes import comparing, cutting
from jaxtorch_prim.programs.derivatives import Derivative, check_unchanged
from jaxtorch_prim.programs.program import Indices, Program, pick
from jaxtorch_prim.tracing.quirks.sparse import is_sparse
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import continue_recording
from jaxtorch_prim.tracing.trace import Trace


class _Tape(NamedTuple):
    """An open recording of the forward pass. Its graph returns the outputs, and then `saved`."""

    trace: Trace
    recorder: Recorder
    primals: list[torch.Tensor]
    outputs: list[torch.Tensor]
    saved: list[torch.Tensor]


class Backward(NamedTuple):
    """A derivative's whole graph, and the Value in it of each Value of the forward graph."""

    trace: Trace
    counterparts: dict[Value, Value]


class JointTrace:
    """One recording of a call's forward and backward passes, differentiated in the inputs `wrt`."""

    def __init__(self, call: Program, wrt: Indices) -> None:
        self.wrt = wrt
        self.residuals: list[cutting.Residual] = []
        # The call's outputs and then the residuals, or why the forward pass does not trace.
        self.forward = call.trace()
        if self.forward.graph is None:
            return
        tape = _record_forward(call, wrt)
        self._recorded = self.forward = tape.trace
        # For each output, whether autograd connects it to `wrt`.
        self.is_connected = [output.requires_grad for output in tape.outputs]
        # A backward pass may change what the forward pass saved, so a tape serves only once.
        self._unused = [tape] if tape.trace.graph else []
        self._backward: dict[tuple[type, Indices, Indices], Backward] = {}
        if tape.trace.graph and not tape.trace.graph.is_varying:
            graph, self.residuals = cutting.with_residuals(tape.trace.graph, len(call.outputs))
            self.forward = tape.trace.rewritten(lambda _: graph)

    def backward(self, derivative: Derivative) -> Backward:
        if derivative.parent is not derivative.root or not set(derivative.wrt) <= set(self.wrt):
            return self._matched(derivative.trace())
        key = type(derivative), derivative.wrt, derivative.of
        if key not in self._backward:
            found = self._continue(derivative) or Backward(derivative.trace(), {})
            self._backward.setdefault(key, found)
        return self._backward[key]

    def _matched(self, trace: Trace) -> Backward:
        """For a derivative with a recording of its own, which starts with the forward pass too."""
        if trace.graph is None:
            return Backward(trace, {})
        forward = self.forward.require_graph()
        written = forward.written | trace.graph.written
        pairs = comparing.also_computed_by(forward, trace.graph).items()
        # Equal values are one value here, which only one residual can stand for.
        bases = {residual.base for residual in self.residuals}
        found = {
            b: a for a, b in pairs if a in bases and written.isdisjoint((a.storage, b.storage))
        }
        return Backward(trace, {a: b for b, a in found.items()})

    def _continue(self, derivative: Derivative) -> Backward | None:
        """Records the backward pass. Returns None if it does not trace."""

        def attempt(facts: Facts) -> Backward | None:
            try:
                tape = self._unused.pop()
            except IndexError:
                tape = _record_forward(derivative.parent, self.wrt)
            # What is discovered here holds for the backward pass alone.
            tape.recorder.facts |= facts
            return self._record_backward(tape, derivative) if tape.trace.graph else None

        return with_discoveries(attempt, NO_FACTS)

    def _record_backward(self, tape: _Tape, derivative: Derivative) -> Backward | None:
        def run(recorder: Recorder, vectors: Tensors) -> Tensors:
            leaves, outputs = pick(tape.primals, derivative.wrt), pick(tape.outputs, derivative.of)
            # With what was saved, so that no write to it is pruned as unused.
            return [*derivative.from_forward(recorder, leaves, outputs, vectors, False), *saved]

        saved, count = list(tape.saved), len(derivative.outputs)
        first_node = len(tape.recorder.nodes)
        vectors = derivative.inputs[derivative.primal_count :]
        trace = continue_recording(tape.recorder, run, vectors)
        if trace.graph is None:
            return None
        changed = {storage for node in tape.recorder.nodes[first_node:] for storage in node.writes}
        pairs = comparing.counterparts(self._recorded.require_graph(), tape.trace.require_graph())
        defined = set(trace.graph.values())
        return Backward(
            trace.rewritten(
                lambda graph: dataclasses.replace(graph, outputs=graph.outputs[:count])
            ),
            {a: b for a, b in pairs.items() if b in defined and b.storage not in changed},
        )


def _record_forward(call: Program, wrt: Indices) -> _Tape:
    def attempt(facts: Facts) -> _Tape:
        primals: list[torch.Tensor] = []
        outputs: list[torch.Tensor] = []
        saved: list[torch.Tensor] = []

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
            alias = tensor.detach()
            if not is_sparse(alias):  # That is a constant, and so no residual.
                saved.append(alias)
            return alias, write_count(tensor)

        def run(recorder: Recorder, tensors: Tensors) -> Tensors:
            primals.extend(tracked(recorder, tensors, wrt))
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                outputs.extend(call(recorder, primals))
            return [*outputs, *saved]

        recorder = Recorder(torch.device(call.origin.device_type), facts, call.assumptions())
        trace = continue_recording(recorder, run, call.inputs)
        return _Tape(trace, recorder, primals, outputs, saved)

    tape = with_discoveries(attempt, call.facts() | call.trace().facts)
    graph: Graph | None = tape.trace.graph
    if graph:
        results = pruned(graph, graph.outputs[: len(call.outputs)])
        check_unchanged(call, call.origin.device_type, results, wrt)
    return tape


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Returns a saved tensor, or raises if it has changed. Autograd skips that check here."""
    tensor, writes = packed
    if write_count(tensor) != writes:
        raise RuntimeError("a value that the backward pass needs was changed in place")
    return tensor
