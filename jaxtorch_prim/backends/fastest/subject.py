"""What is tuned: a program's graph in a form that the compilers take."""

import dataclasses
from typing import NamedTuple

import torch

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.ragged.padding import padded
from jaxtorch_prim.programs.program import Indices, Program
from jaxtorch_prim.programs.vmap import Vmap, innermost
from jaxtorch_prim.tracing.trace import Trace


class CannotTune(Exception):
    """The message says why, and ends the sentence "Nothing was timed: ..."."""


class Subject(NamedTuple):
    """Both graphs have the program's inputs and outputs."""

    # Its graph has fixed sizes.
    trace: Trace
    # What the default backend replays, whose sizes may depend on values.
    replayed: Graph
    # The positions of the outputs that are no residuals.
    results: Indices


def subject_of(program: Program, device_type: str) -> Subject:
    """Raises CannotTune."""
    inner = program
    if innermost(program).trace(device_type).graph is None:
        # XLA can hold no residual of such code, so its backward graph starts from the inputs.
        inner = program.bare().program
    row = innermost(inner).trace(device_type)
    if row.graph is None:
        raise CannotTune("it has no graph ahead of time")
    if any(node.is_foreign for node in row.graph.nodes) or program.facts().impurity:
        raise CannotTune("a custom operator or a generator may not be safe to run ahead of time")
    trace = inner.trace(device_type)
    if trace.graph is None:
        raise CannotTune("it runs row by row")
    fixed = _with_fixed_sizes(inner, device_type) if trace.graph.is_varying else trace.graph
    graphs = [fixed, trace.graph]
    if inner is not program:
        graphs = [_with_signature_of(program, graph, device_type) for graph in graphs]
    is_provisional = trace.is_provisional or fixed is not trace.graph or inner is not program
    changes = {"graph": graphs[0], "outputs": program.outputs, "is_provisional": is_provisional}
    results = tuple(i for i, kept in enumerate(program.bare().outputs) if kept is not None)
    return Subject(dataclasses.replace(trace, **changes), graphs[1], results)  # type: ignore[arg-type]


def _with_fixed_sizes(program: Program, device_type: str) -> Graph:
    """Only masks are padded. How much padding a list of neighbours wastes depends on real data."""
    row = innermost(program).trace(device_type).require_graph()
    try:
        graph = padded(row, device_type, only_masks=True)
        for level in reversed(program.levels() if isinstance(program, Vmap) else []):
            graph = level.vectorise(graph, device_type)
    except TracingError as error:
        raise CannotTune(f"its sizes depend on values, and {error}") from None
    return graph


def _with_signature_of(program: Program, graph: Graph, device_type: str) -> Graph:
    """Takes the graph of `program.bare()`. It ignores the ticket, or returns a blank one."""
    bare, device = program.bare(), torch.device(device_type)

    def new(spec: Spec) -> Value:
        return Value((), (), 0, getattr(torch, spec.dtype), device, None).row_major(spec.shape)

    given = dict(zip(bare.kept, graph.inputs, strict=True))
    inputs = [given.get(i) or new(spec) for i, spec in enumerate(program.inputs)]
    nodes, outputs = list(graph.nodes), []
    for spec, position in zip(program.outputs, bare.outputs, strict=True):
        outputs.append(new(spec) if position is None else graph.outputs[position])
        if position is None:
            options = {"dtype": outputs[-1].dtype, "device": device}
            nodes.append(Node(torch.ops.aten.zeros.default, ([*spec.shape],), options, outputs[-1]))
    if all(position is None for position in bare.outputs):
        # Nothing reads the call's own results, and the backward graph makes its checks.
        return Graph(inputs, {}, nodes[len(graph.nodes) :], outputs)
    return Graph(inputs, graph.constants, nodes, outputs)
