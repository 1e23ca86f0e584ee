"""Plans a program that no one graph of fixed sizes serves: its sizes or its path depend on values.

XLA cannot hold the residuals of such a program. Its forward pass keeps them here, and returns a
ticket, as an eager one does for its tape. A backward pass that finds none computes them again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch

from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.backends import eager
from jaxtorch_prim.backends.dispatch import Dispatcher, Part, paths_of
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.programs.program import Program, pick
from jaxtorch_prim.programs.vmap import Vmap, innermost
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.tracing.trace import Trace

PlanGraph = Callable[[Program, Trace, str, bool], Plan]

# After each further call in a row that graphs have served badly, twice as many skip them.
_MOST_SKIPPED = 255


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
    bare, facts = program.bare(), program.facts()
    build_it = functools.partial(build, program, facts, plan_graph)
    if _has_only_residuals(program):
        why = "only its backward pass is needed, which runs the forward part too"
        return Plan("none", why, None, build_it, facts)
    row, paths = innermost(bare.program).trace(device_type), paths_of(bare.program, device_type)
    if row.graph is None and not row.wants_answers:
        _note_no_graph(program)
        return eager.plan(program, f"the code does not trace: {row.obstacle}", facts | row.facts)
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
        facts | row.facts,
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


@dataclasses.dataclass(eq=False)
class _Kept:
    """What a forward pass has left for its ticket. `Tapes` holds it."""

    parts: list[Part]
    ticket_shape: torch.Size
    device: torch.device

    def size(self) -> int:
        tensors = leaves([part.kept for part in self.parts], torch.Tensor)
        return sum({storage_id(t): t.untyped_storage().nbytes() for t in tensors}.values())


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
        self._failures = self._to_skip = 0
        self._handover = None if self._bare.ticket is None else self._bare.handover
        self._is_forward, self._position = None in self._bare.outputs, self._bare.ticket or 0
        if self._handover:
            shape = (program.outputs if self._is_forward else program.inputs)[self._position].shape
            # It numbers the rows, which JAX may reorder, and it makes the first word negative.
            rows = torch.arange(math.prod(shape[:-1]), dtype=torch.int32, device=device)
            self._pattern = torch.stack([~rows, torch.zeros_like(rows)], 1).view(shape)
            is_mapped = isinstance(program, Vmap) and not self._is_forward
            self._shares_rows = is_mapped and self._position in program.batched  # type: ignore[attr-defined]

    def run(self, *operands: torch.Tensor) -> Tensors:
        if self._has_no_work:
            return self._with_residuals([], [])
        forward = self._forward_parts(operands)
        if forward is None or self._skips_graphs():
            return self._python(*operands)
        parts = self._dispatcher.run(pick(operands, self._bare.kept), forward)
        self._note(parts)
        if parts is None:
            if not (self._dispatcher.paths.traces or self._dispatcher.paths.may_grow):
                _note_no_graph(self._program)
            return self._python(*operands)
        results = self._dispatcher.joined(parts)
        return self._with_residuals(results, parts) if self._is_forward else results

    def _skips_graphs(self) -> bool:
        # A backward pass that runs the Python needs the tape of a forward pass that did.
        if self._handover and self._is_forward and self._handover.backward_lacks_graph.is_set():
            return True
        self._to_skip -= self._to_skip > 0
        return self._to_skip > 0

    def _note(self, parts: list[Part] | None) -> None:
        """Trying several graphs takes longer than running the Python, except for many rows."""
        if parts is not None and self._dispatcher.wasted < 3:
            self._failures = 0
            return
        self._to_skip = min(2**self._failures, _MOST_SKIPPED)
        self._failures += self._to_skip < _MOST_SKIPPED

    def _forward_parts(self, operands: Tensors) -> list[Part] | None:
        """Returns what the forward pass has kept, or None if it has run the Python."""
        if not self._handover or self._is_forward:
            return []
        ticket = operands[self._position]
        words = (ticket ^ self._pattern).view(-1, 2)
        rows = words.tolist()
        if not rows or rows[0][0] <= 0:
            return None if rows and rows[0][0] < -1 else []
        kept = self._handover.kept.take(words[0]) if rows.count(rows[0]) == len(rows) else None
        if kept is None or kept.ticket_shape != ticket.shape:
            self._handover.kept.note_miss()
            return []
        return [part for part in kept.parts if self._shares_rows or part.rows is None]

    def _with_residuals(self, results: Tensors, parts: list[Part]) -> Tensors:
        given = iter(results)
        outputs = [
            self._filler(spec) if position is None else next(given)
            for position, spec in zip(self._bare.outputs, self._program.outputs, strict=True)
        ]
        if self._handover:
            parts = [part._replace(results=()) for part in parts]
            kept = _Kept(parts, self._pattern.shape, self._device)
            outputs[self._position] = self._handover.kept.keep(kept, self._device) ^ self._pattern
        return outputs

    def _filler(self, spec: Spec) -> torch.Tensor:
        zero = torch.zeros((), dtype=getattr(torch, spec.dtype), device=self._device)
        return zero.expand(spec.shape)
