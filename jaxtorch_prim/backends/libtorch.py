"""The base of the backends that run a program in libtorch, behind a custom call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim.backends import eager
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import Vmap
from jaxtorch_prim.runtime.custom_call import PLATFORMS, emit_custom_call
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.guard import Tensors
from jaxtorch_prim.tracing.trace import NO_FACTS, Trace


class LibtorchBackend:
    """A subclass says how to run a graph, in `plan_graph`. Code with no graph runs eagerly."""

    runs_graphs = True
    lowers_repeatably = True
    platforms: tuple[str | None, ...] = PLATFORMS

    def __init__(self, name: str, *, needs_graph: bool) -> None:
        self.name, self.needs_graph = name, needs_graph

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
        trace = program.trace(device_type)
        if trace.graph:
            return self.plan_graph(program, trace, device_type, for_one_row)
        if trace.runs_by_rows:
            assert isinstance(program, Vmap)
            return _looped(program, self.plan(program.parent, device_type, for_one_row=True))
        if self.needs_graph:
            raise program.cannot_trace(trace)
        facts = program.facts() | trace.facts
        return eager.plan(program, f"the code does not trace: {trace.obstacle}", facts)

    def lower(self, platform: str, context: Any, *operands: Any, program: Program) -> Sequence[Any]:
        return emit_custom_call(context, operands, program, platform, self.plan(program, platform))

    def explain(self, program: Program) -> str:
        plan = self.plan(program, program.origin.device_type)
        graph = plan.graph or "None: the Python runs on every call."
        return f"Backend: {plan.backend}, because {plan.reason}.\n\nATen graph:\n{graph}"


class EagerBackend(LibtorchBackend):
    runs_graphs = False


def _looped(program: Vmap, inner: Plan) -> Plan:
    def build(device: torch.device) -> Callable[..., Tensors]:
        run_row = inner.build(device)
        return lambda *operands: program.loop(run_row, operands, device)

    return inner._replace(build=build, native=None)
