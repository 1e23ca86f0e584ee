"""Plans the replay of a graph."""

import functools

from jaxtorch_prim.backends.libtorch import LibtorchBackend
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.backends.replay.placement import placed
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.trace import Trace


class ReplayBackend(LibtorchBackend):
    def plan_graph(
        self, program: Program, trace: Trace, device_type: str, for_one_row: bool
    ) -> Plan:
        why = f"backend={self.name!r} was asked for" if self.needs_graph else "the code traces"
        runnable, placement = placed(trace.require_graph(), None if for_one_row else device_type)
        build = functools.partial(codegen.build, runnable)
        return Plan("graph", why, trace.graph, build, trace.facts, placement)
