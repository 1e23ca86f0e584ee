"""Plans a program whose sizes or path depend on values, so that no fixed graph serves it."""

import functools
from collections.abc import Callable

import torch

from jaxtorch_prim.backends import eager
from jaxtorch_prim.backends.dispatch import Dispatcher
from jaxtorch_prim.backends.graph_tickets import GraphTickets
from jaxtorch_prim.backends.known_paths import paths_of
from jaxtorch_prim.backends.runnable import Part
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import innermost
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.trace import Trace

PlanGraph = Callable[[Program, Trace, str, bool], Plan]

# After each further call in a row that graphs have served badly, twice as many skip them.
_MOST_SKIPPED = 255
# So many graphs may fail before one that holds, in a call that they serve well.
_MOST_WASTED = 2


def has_no_fixed_graph(program: Program, device_type: str) -> bool:
    """Whether it has no graph of fixed sizes, but has another kind or may get one from a call."""
    if program.origin.options.has_side_effect:
        return False
    root = program.root.trace(device_type)
    if root.graph is None or root.graph.is_varying:
        return root.graph is not None or root.wants_answers
    row = innermost(program).trace(device_type)
    return row.graph is None and row.wants_answers


def plan(program: Program, device_type: str, plan_graph: PlanGraph) -> Plan:
    bare, has_work = program.bare(), not _has_only_residuals(program)
    row = innermost(bare.program if has_work else program.root).trace(device_type)
    facts, paths = program.facts() | row.facts, paths_of(bare.program, device_type)
    build_it = functools.partial(build, program, facts, plan_graph)
    if not has_work:
        why = "only its backward pass is needed, which runs the forward part too"
        return Plan("none", why, None, build_it, facts)
    if row.graph is None and not row.wants_answers:
        _note_no_graph(program)
        return eager.plan(program, f"the code does not trace: {row.obstacle}", facts)
    if row.graph is None:
        why = f"the first call on each path records it, from real values: {row.obstacle}"
        return Plan("graph", why, None, build_it, facts)
    if not paths.traces:
        paths.put_first(row)
    whole = bare.program.trace(device_type)
    why = "the code traces, with sizes that each call finds"
    return Plan(
        "graph",
        why,
        whole.graph or row.graph,
        build_it,
        facts,
        has_fallback=True,
        loops_over_rows=whole.runs_by_rows,
    )


def _note_no_graph(program: Program) -> None:
    if program.residual_inputs:
        program.bare().handover.backward_lacks_graph.set()


def _has_only_residuals(program: Program) -> bool:
    outputs = program.bare().outputs
    return bool(outputs) and all(position is None for position in outputs)


def built(plan: Plan, device: torch.device) -> Callable[..., Tensors]:
    """A graph with a custom operator may cut its operands off from their memory when it fails."""
    run = plan.build(device)
    if plan.hides_operands:
        return run
    return lambda *given: run(*(x.clone() if isinstance(x, torch.Tensor) else x for x in given))


def build(
    program: Program, facts: Facts, plan_graph: PlanGraph, device: torch.device
) -> Callable[..., Tensors]:
    return _Runner(program, program.facts() | facts, plan_graph, device).run


class _Runner:
    def __init__(
        self, program: Program, facts: Facts, plan_graph: PlanGraph, device: torch.device
    ) -> None:
        self._program, self._bare, self._device = program, program.bare(), device

        def compile(graph: Graph) -> Callable[..., Tensors]:
            return built(plan_graph(program, Trace(graph, facts=facts), device.type, True), device)

        outputs = tuple(position for position in self._bare.outputs if position is not None)
        build_python = functools.partial(eager.build, facts=facts, device=device)
        self._dispatcher = Dispatcher(self._bare.program, outputs, device, compile, build_python)
        self._python = build_python(program)
        self._has_no_work = _has_only_residuals(program)
        self._is_forward = None in self._bare.outputs
        self._tickets = None if self._bare.ticket is None else GraphTickets(program, device)
        self._failures = self._to_skip = 0

    def run(self, *operands: torch.Tensor) -> Tensors:
        if self._has_no_work:
            return self._with_residuals([], [])
        has_ticket = self._tickets is not None and not self._is_forward
        forward = self._tickets.redeem(operands) if self._tickets and has_ticket else []
        if forward is None or self._skips_graphs():
            return self._python(*operands)
        parts = self._dispatcher.run([operands[i] for i in self._bare.kept], forward)
        # Trying several graphs takes longer than running the Python.
        if parts is not None and self._dispatcher.wasted <= _MOST_WASTED:
            self._failures = 0
        else:
            self._to_skip = min(2**self._failures - 1, _MOST_SKIPPED)
            self._failures += self._to_skip < _MOST_SKIPPED
        if parts is None:
            if not (self._dispatcher.paths.traces or self._dispatcher.paths.may_grow):
                _note_no_graph(self._program)
            return self._python(*operands)
        results = self._dispatcher.joined(parts)
        return self._with_residuals(results, parts) if self._is_forward else results

    def _skips_graphs(self) -> bool:
        if self._to_skip > 0:
            self._to_skip -= 1
            return True
        # A backward pass that runs the Python needs the tape of a forward pass that did.
        return self._is_forward and self._bare.handover.backward_lacks_graph.is_set()

    def _with_residuals(self, results: Tensors, parts: list[Part]) -> Tensors:
        given, outputs = iter(results), []
        for i, position in enumerate(self._bare.outputs):
            if self._tickets and i == self._bare.ticket:
                outputs.append(self._tickets.issue(parts))
            else:
                outputs.append(self._filler(i) if position is None else next(given))
        return outputs

    def _filler(self, position: int) -> torch.Tensor:
        """For a residual that XLA holds, and that the backward pass will ignore."""
        shape, dtype = self._program.outputs[position]
        return torch.zeros((), dtype=getattr(torch, dtype), device=self._device).expand(shape)
