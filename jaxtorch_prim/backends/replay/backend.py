"""Plans the replay of a graph."""

import functools

from jaxtorch_prim.backends.libtorch import LibtorchBackend
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.backends.replay.placement import placed
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.passes.counters import with_plain_counters
from jaxtorch_prim.passes.host_keys import with_one_read_of_keys
from jaxtorch_prim.passes.positions import with_plain_positions
from jaxtorch_prim.passes.sharing import without_repeats
from jaxtorch_prim.passes.slice_sums import with_slices_added_in_place
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.trace import Trace


class ReplayBackend(LibtorchBackend):
    def plan_graph(
        self, program: Program, trace: Trace, device_type: str, for_one_row: bool
    ) -> Plan:
        why = f"backend={self.name!r} was asked for" if self.needs_graph else "the code traces"
        graph = self.simplified(trace.require_graph())
        runnable, placement = placed(graph, None if for_one_row else device_type)
        build = functools.partial(codegen.build, runnable)
        return Plan("graph", why, trace.graph, build, trace.facts, placement, can_be_captured=True)

    def simplified(self, graph: Graph) -> Graph:
        graph = without_repeats(with_plain_positions(with_plain_counters(graph)))
        return with_one_read_of_keys(with_slices_added_in_place(graph))


DEFAULT = ReplayBackend("auto", needs_graph=False)
GRAPH = ReplayBackend("graph", needs_graph=True)
