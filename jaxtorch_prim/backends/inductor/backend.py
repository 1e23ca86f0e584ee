"""Plans a graph as a library that Inductor has compiled, or as a replay where that fails."""

import contextlib
import functools
import warnings

from jaxtorch_prim.backends.inductor.compiler import CompilationFailed
from jaxtorch_prim.backends.inductor.executable import executable_for
from jaxtorch_prim.backends.inductor.layouts import placement_of, with_aliases
from jaxtorch_prim.backends.libtorch import LibtorchBackend
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.backends.replay.backend import GRAPH
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.passes.ragged.padding import padded
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Placement, Plan
from jaxtorch_prim.tracing.trace import Trace


class InductorBackend(LibtorchBackend):
    def with_fixed_sizes(self, graph: Graph, device_type: str) -> Graph:
        """Padding a list of neighbours to all pairs would cost more than compiling gains."""
        with contextlib.suppress(TracingError):
            return padded(graph, device_type, only_masks=True) if graph.is_varying else graph
        return graph

    def plan_graph(
        self, program: Program, trace: Trace, device_type: str, for_one_row: bool
    ) -> Plan:
        graph = self.with_fixed_sizes(trace.require_graph(), device_type)
        if graph.is_varying:
            plan = GRAPH.plan_graph(program, trace, device_type, for_one_row)
            return plan._replace(reason="Inductor needs fixed sizes, and these depend on values")
        fixed = trace.rewritten(lambda _: graph)
        try:
            return compiled_plan(program, fixed, device_type, for_one_row)
        except CompilationFailed as failure:
            why = f"Inductor could not compile it: {failure}"
            warnings.warn(f"'{program.label}' runs on the graph backend. {why}", stacklevel=1)
            return Plan("graph", why, graph, functools.partial(codegen.build, graph), trace.facts)


def compiled_plan(program: Program, trace: Trace, device_type: str, for_one_row: bool) -> Plan:
    """As `plan_graph`, for a graph of fixed sizes. Raises CompilationFailed."""
    graph, origin = trace.require_graph(), program.origin
    placement = Placement() if for_one_row else placement_of(graph, program.residual_inputs)
    # A call that may start again in Python needs its operands whole.
    if not (for_one_row or trace.may_fall_back):
        placement = with_aliases(placement, graph, device_type)
    executable = executable_for(graph, placement, device_type, program.label)
    native = None
    if operators := executable.python_operators:
        how = f"the compiled code runs from Python, which it needs for {operators}"
    elif placement.aliases:
        how = "it runs without the GIL, once Python has started it, and updates operands in place"
    elif origin.versions.tensors:
        how = "it runs without the GIL, once Python has checked that no weight has changed"
    elif device_type == "cuda" and (graph.constants or origin.options.sync_default_stream):
        how = "it runs without the GIL, once Python has chosen its stream and constants"
    else:
        how, native = "it runs from the handler, without the GIL", executable.library
    build = functools.partial(executable.build, functools.partial(codegen.build, graph))
    why = f"backend='inductor' was asked for; {how}"
    return Plan("inductor", why, graph, build, trace.facts, placement, native)
