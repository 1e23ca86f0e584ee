"""Runs the Python of a mapped derivative: each point once, and then all of its directions.

A mapped derivative is always some `Vmap`s around a chain of derivatives of one program. That chain
runs in *stages*. Stage 0 is the forward pass, and stage n applies the n-th derivative to its
vectors. A mapped axis is a loop around the first stage that it reaches, so the stages before that
one run once for all its rows. An axis that only the last stage sees is batched instead.

Forward mode takes two backward passes. So where a JVP has no more outputs than directions, reverse
mode writes its Jacobian out, and the tangents are multiplied by that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from jaxtorch_prim.autograd.batches import check_repeatable, in_batches, same_draws, written_out
from jaxtorch_prim.autograd.linear_maps import ReverseMap
from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched, may_run_unwatched
from jaxtorch_prim.programs.derivatives import Derivative, Jvp
from jaxtorch_prim.programs.program import Indices, Program, Select, pick, without
from jaxtorch_prim.programs.residuals import WithResiduals


class MappedAxis(NamedTuple):
    """One `Vmap`."""

    size: int
    batched: Indices
    summed: Indices


# By its number, the current row or rows of each mapped axis that has been entered.
_Rows = dict[int, int | slice]
# By their positions among the inputs of the chain.
_Inputs = dict[int, torch.Tensor]


class Directions:
    """The stages of a program that is mapped along `axes`, outermost first."""

    def __init__(self, program: Program, axes: Sequence[MappedAxis]) -> None:
        self.axes, self.results = axes, program.outputs
        # Where the chain's inputs are among the operands, and the results among its outputs.
        self.operands = tuple(range(len(program.inputs)))
        self.keep = tuple(range(len(program.outputs)))
        handover, self.ticket = None, 0
        while isinstance(program, (Select, WithResiduals)):
            if isinstance(program, Select):
                self.keep = pick(program.keep, self.keep)
            else:
                if program.handover.tapes:
                    handover = program.handover
                    self.ticket = self.operands[program.residual_inputs[-1]]
                plain = without(len(self.operands), program.residual_inputs)
                self.operands = pick(self.operands, plain)
            program = program.parent
        self.derivatives: list[Derivative] = []
        while isinstance(program, Derivative):
            self.derivatives.insert(0, program)
            program = program.parent
        self.forward = program
        wrt = {i for each in self.derivatives for i in each.wrt if i < len(program.inputs)}
        self.tapes = handover.tapes if handover and wrt <= set(handover.wrt) else None
        ends = [len(stage.inputs) for stage in (program, *self.derivatives)]
        # For each stage, the chain's inputs that are new there, and the axes that start there.
        self.new_inputs = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
        self.loops: list[list[int]] = [[] for _ in ends]
        for number, axis in enumerate(axes):
            self.loops[self._first_stage(axis)].append(number)

    def _first_stage(self, axis: MappedAxis) -> int:
        batched = set(axis.batched)
        if self.tapes and self.ticket in batched:
            return 0
        reached = (not batched.isdisjoint(pick(self.operands, new)) for new in self.new_inputs)
        return next(itertools.compress(itertools.count(), reached), 0)

    @property
    def shares_points(self) -> bool:
        """Whether some rows differ in their directions alone."""
        return any(self.loops[1:])

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return _Evaluation(self, guard, tensors).run()


class _Evaluation:
    def __init__(self, plan: Directions, guard: OperatorGuard, operands: Tensors) -> None:
        self._plan, self._guard, self._operands = plan, guard, operands
        self._totals = []
        for position, spec in enumerate(plan.results):
            shape = [axis.size for axis in plan.axes if position not in axis.summed]
            dtype = getattr(torch, spec.dtype)
            # A running sum in bfloat16 would stop growing at 256 rows.
            if len(shape) < len(plan.axes) and dtype.itemsize < 4:
                dtype = torch.float32
            self._totals.append(
                torch.zeros((*shape, *spec.shape), dtype=dtype, device=guard.device)
            )

    def run(self) -> Tensors:
        for rows in self._each_row(self._plan.loops[0], {}):
            self._at_point(rows)
        pairs = zip(self._totals, self._plan.results, strict=True)
        return [total.to(getattr(torch, spec.dtype)) for total, spec in pairs]

    def _at_point(self, rows: _Rows) -> None:
        plan, guard = self._plan, self._guard
        tape = plan.tapes.take(self._row_of(plan.ticket, rows)) if plan.tapes else None
        if tape is not None and isinstance(guard, Unwatched):
            tape.resume(guard)
            self._differentiate(1, rows, tape.leaves, tape.outputs)
            return
        inputs = self._inputs(0, rows)
        outputs = plan.forward(guard, [*inputs.values()])
        guard.note_hooks()
        self._differentiate(1, rows, inputs, outputs)
        if plan.tapes and tape is None and may_run_unwatched(guard.facts):
            plan.tapes.note_miss()

    def _differentiate(self, stage: int, rows: _Rows, inputs: _Inputs, outputs: Tensors) -> None:
        """Runs this stage and the later ones, given the inputs and outputs of the one before."""
        plan, guard = self._plan, self._guard
        derivative, is_final = plan.derivatives[stage - 1], stage == len(plan.derivatives)
        leaves, outputs = [inputs[i] for i in derivative.wrt], pick(outputs, derivative.of)
        if is_final:
            with derivative.with_fallback(guard, outputs, False):
                self._finish(derivative, rows, leaves, outputs)
            return
        linear = derivative.at_point(guard, leaves, outputs, True)
        if self._row_count(stage) > 1:
            check_repeatable(linear)
        for row in self._each_row(plan.loops[stage], rows):
            vectors = self._inputs(stage, row)
            with same_draws(guard):
                results = linear([*vectors.values()], is_last=False)
                self._differentiate(stage + 1, row, inputs | vectors, results)

    def _finish(
        self, derivative: Derivative, rows: _Rows, leaves: Tensors, outputs: Tensors
    ) -> None:
        """Runs the last stage. Its longest axis is batched."""
        plan, guard, stage = self._plan, self._guard, len(self._plan.derivatives)
        if self._row_count(stage) == 1:
            (row,) = self._each_row(plan.loops[stage], rows)
            linear = derivative.at_point(guard, leaves, outputs, False)
            # An earlier stage may have rows left, which go back over the same tape.
            self._add(row, linear([*self._inputs(stage, row).values()], is_last=stage == 1))
            return
        *loops, number = sorted(plan.loops[stage], key=lambda number: plan.axes[number].size)
        axis, operands = plan.axes[number], pick(plan.operands, plan.new_inputs[stage])
        matrix = None
        if isinstance(derivative, Jvp) and set(operands) <= set(axis.batched):
            matrix = written_out(ReverseMap(guard, leaves, outputs, False, stage == 1), axis.size)
        if matrix is None:
            linear = derivative.at_point(guard, leaves, outputs, False)
            check_repeatable(linear)
        for outer in self._each_row(loops, rows):
            whole, vectors = outer | {number: slice(None)}, []
            for operand in operands:
                vector = self._row_of(operand, whole)
                is_shared = operand not in axis.batched
                vectors.append(vector.expand(axis.size, *vector.shape) if is_shared else vector)
            if matrix is not None:
                self._add(whole, matrix(vectors))
                continue
            for part, results in in_batches(linear, vectors):
                self._add(outer | {number: part}, results)

    def _row_count(self, stage: int) -> int:
        return math.prod(self._plan.axes[number].size for number in self._plan.loops[stage])

    def _each_row(self, numbers: Sequence[int], outer: _Rows) -> Iterator[_Rows]:
        for row in itertools.product(*(range(self._plan.axes[n].size) for n in numbers)):
            yield outer | dict(zip(numbers, row, strict=True))

    def _row_of(self, operand: int, rows: _Rows) -> torch.Tensor:
        index = [rows[n] for n, axis in enumerate(self._plan.axes) if operand in axis.batched]
        return self._operands[operand][tuple(index)] if index else self._operands[operand]

    def _inputs(self, stage: int, rows: _Rows) -> _Inputs:
        """Returns the stage's new inputs, as leaves where a later stage differentiates in them."""
        plan, new = self._plan, self._plan.new_inputs[stage]
        weight_count = plan.forward.origin.layout.weight_count
        tensors = []
        for i in new:
            tensor = self._row_of(plan.operands[i], rows)
            # The code may write to an argument, and as_strided counts from a storage's start.
            is_shared_weight = i < weight_count and tensor is self._operands[plan.operands[i]]
            tensors.append(tensor if is_shared_weight else tensor.clone())
        wrt = {i for derivative in plan.derivatives[stage:] for i in derivative.wrt}
        tensors = tracked(self._guard, tensors, [i - new.start for i in new if i in wrt])
        return dict(zip(new, tensors, strict=True))

    def _add(self, rows: _Rows, results: Tensors) -> None:
        for position, result in enumerate(pick(results, self._plan.keep)):
            result, total, index = result.detach(), self._totals[position], []
            for number, axis in enumerate(self._plan.axes):
                if position not in axis.summed:
                    index.append(rows[number])
                elif isinstance(rows[number], slice):
                    result = result.sum(0, dtype=total.dtype)
            if len(index) == len(self._plan.axes):
                total[tuple(index)] = result
            else:
                total[tuple(index)] += result
