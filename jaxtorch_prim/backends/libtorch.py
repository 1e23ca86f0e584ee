"""The base of the backends that run a program in libtorch, behind a custom call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim.backends import eager, paths
from jaxtorch_prim.backends.fallback import with_fallback
from jaxtorch_prim.backends.outside import lower_in_pieces
from jaxtorch_prim.guard.facts import NO_FACTS
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.kinds import is_outside
from jaxtorch_prim.programs.origin import Summary
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import Vmap
from jaxtorch_prim.runtime import cuda_graphs
from jaxtorch_prim.runtime.custom_call import PLATFORMS, emit_custom_call
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.trace import Trace


class LibtorchBackend:
    """A subclass says how to run a graph, in `plan_graph`. Code with no graph runs eagerly."""

    runs_graphs = True
    lowers_repeatably = True
    is_inlined = False
    platforms: tuple[str | None, ...] = PLATFORMS

    def __init__(self, name: str, *, needs_graph: bool) -> None:
        self.name, self.needs_graph = name, needs_graph
        self.runs_directly = not needs_graph

    def plan_graph(
        self, program: Program, trace: Trace, device_type: str, for_one_row: bool
    ) -> Plan:
        """Returns the plan that runs `trace.graph`.

        With `for_one_row` it will run in a loop, and has none of XLA's buffers to write to.
        """
        raise NotImplementedError

    def plan(self, program: Program, device_type: str, *, for_one_row: bool = False) -> Plan:
        if program.origin.options.has_side_effect:
            return eager.plan(program, "has_side_effect=True", NO_FACTS)
        if not self.runs_graphs:
            return eager.plan(program, f"backend={self.name!r} was asked for", program.facts())
        if device_type == "cuda" and not torch.cuda.is_available():
            return eager.plan(program, "torch has no CUDA device to trace for", program.facts())
        if not self.needs_graph and paths.has_no_fixed_graph(program, device_type):
            return paths.plan(program, device_type, self.plan_graph)
        trace = program.trace(device_type)
        if trace.graph and trace.may_fall_back:
            plan = self.plan_graph(program, trace, device_type, for_one_row)
            if plan.placement.aliases:
                plan = self.plan_graph(program, trace, device_type, for_one_row=True)
            return with_fallback(program, plan, self.plan_graph)
        if trace.graph:
            return self.plan_graph(program, trace, device_type, for_one_row)
        if trace.runs_by_rows:
            assert isinstance(program, Vmap)
            if self.calls_jax(program.parent, device_type):
                raise program.cannot_trace(trace)
            return _looped(program, self.plan(program.parent, device_type, for_one_row=True))
        if self.needs_graph:
            raise program.cannot_trace(trace)
        facts = program.facts() | trace.facts
        return eager.plan(program, f"the code does not trace: {trace.obstacle}", facts)

    def lower(self, platform: str, context: Any, *operands: Any, program: Program) -> Sequence[Any]:
        if self.calls_jax(program, platform):
            return lower_in_pieces(self.lower, platform, context, operands, program)
        return emit_custom_call(context, operands, program, platform, self.plan(program, platform))

    def calls_jax(self, program: Program, device_type: str) -> bool:
        can_trace = self.runs_graphs and (device_type != "cuda" or torch.cuda.is_available())
        if can_trace and paths.has_no_fixed_graph(program, device_type):
            return False
        graph = program.trace(device_type).graph if can_trace else None
        return graph is not None and any(is_outside(node.op) for node in graph.nodes)

    def with_fixed_sizes(self, graph: Graph, device_type: str) -> Graph:
        return graph

    def summary(self, program: Program) -> Summary:
        if self.calls_jax(program, program.origin.device_type):
            how = f"Backend: {self.name}, in pieces, with the JAX functions inlined between them."
            return Summary(how, program.trace().graph)
        plan = self.plan(program, program.origin.device_type)
        on_cuda = program.origin.device_type == "cuda"
        capture = f"\n{cuda_graphs.describe(program, plan)}" if on_cuda else ""
        how = f"Backend: {plan.backend}, because {plan.reason}.{capture}"
        return Summary(how, plan.graph, plan.loops_over_rows)

    def explain(self, program: Program) -> str:
        reason, graph, _ = self.summary(program)
        without = "the Python runs on every call" if "eager" in reason.split(",")[0] else "not yet"
        return f"{reason}\n\nATen graph:\n{graph or f'None: {without}.'}"


class EagerBackend(LibtorchBackend):
    runs_graphs = False


def _looped(program: Vmap, inner: Plan) -> Plan:
    def build(device: torch.device) -> Callable[..., Tensors]:
        run_row = inner.build(device)
        return lambda *operands: program.loop(run_row, operands, device)

    return inner._replace(build=build, native=None, loops_over_rows=True)
