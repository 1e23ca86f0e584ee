"""Runs each call, or each group of rows, on the graph of the path that it takes through the code.

A graph that checks an assumption says by failing that the call takes another path. That path is
then recorded from the call's own operands, and kept for later calls.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from jaxtorch_prim.backends.known_paths import Turn, paths_of
from jaxtorch_prim.backends.runnable import Busy, Compile, Part, Runnable, recording_lock
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.kinds import BrokenAssumption, is_outside
from jaxtorch_prim.programs.program import Indices, Program, pick
from jaxtorch_prim.programs.vmap import Vmap
from jaxtorch_prim.tracing.trace import Trace

# Fewer rows than this run one by one, which spares a graph for that number.
_LEAST_ROWS = 3


class _Group(NamedTuple):
    """Rows that have taken the same path so far."""

    rows: list[int]
    tried: frozenset[Trace] = frozenset()
    # Why they left the first path that they tried.
    turn: Turn | None = None
    # A path that has failed only for other rows.
    path: Trace | None = None


class Dispatcher:
    """For a program that has no residuals, on one device."""

    def __init__(
        self,
        program: Program,
        outputs: Indices,
        device: torch.device,
        compile: Compile,
        build_python: Callable[[Program], Callable[..., Tensors]],
    ) -> None:
        """It computes the program's outputs at `outputs`."""
        self._program, self._outputs, self._device = program, outputs, device
        self._compile, self._build_python = compile, build_python
        self.paths = paths_of(program, device.type)
        self._runnables: dict[tuple[Trace, int | None], Runnable | None] = {}
        self._python: Callable[..., Tensors] | None = None
        # How many graphs the last call has run in vain.
        self.wasted = 0
        if isinstance(program, Vmap):
            self._row = Dispatcher(program.parent, outputs, device, compile, build_python)

    def run(self, operands: Tensors, forward: list[Part]) -> list[Part] | None:
        """Returns None if the call is left to the Python. `forward` may be empty."""
        self.wasted = 0
        try:
            if isinstance(self._program, Vmap):
                return self._run_rows(self._program, operands, forward)
            return self._run_whole(operands, _among(forward, None))
        except Busy:
            return None

    def _run_whole(self, operands: Tensors, forward: Part | None) -> list[Part] | None:
        paths, turn = self.paths, None
        tried: set[Trace] = set()
        is_new = False
        while not is_new:
            trace = paths.next_to_try(turn, tried)
            if is_new := trace is None:
                trace = self._recorded(operands)
            if trace is None:
                break
            try:
                part = self._attempt(trace, operands, None, 1, forward)
            except (Busy, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self.wasted += 1
                paths.failures += is_new
                if not isinstance(error, BrokenAssumption):
                    return None  # The Python gives PyTorch's own error, or catches it.
                tried.add(trace)
                turn = turn or next(iter(_turns(trace, error, 1)))
            else:
                paths.put_first(trace)
                paths.note_route(turn, trace)
                paths.unused.update([trace] if is_new else ())
                return [part]
        paths.note_route(turn, None)
        return None

    def _recorded(self, operands: Tensors) -> Trace | None:
        if not self.paths.may_grow:
            return None
        trace = None
        with recording_lock(), contextlib.suppress(Exception):  # The Python raises it again.
            trace = self._program.trace_path(self._device.type, operands)
        if trace and trace.graph and not any(is_outside(node.op) for node in trace.graph.nodes):
            return trace
        self.paths.failures += 1
        return None

    def _attempt(
        self, trace: Trace, operands: Tensors, rows: Any, count: int, forward: Part | None
    ) -> Part:
        runnable = self._runnable(trace, rows and len(rows))
        if runnable is None:
            raise LookupError("This path cannot be vectorised.")
        results, kept = runnable.run(operands, forward)
        self.paths.unused.discard(trace)
        return Part(rows, count, results, runnable, kept)

    def _runnable(self, trace: Trace, size: int | None) -> Runnable | None:
        if (trace, size) not in self._runnables:
            program: Any = self._program
            if size is not None:
                how = program.batched, size, program.summed, program.common
                program = program.parent.derive(Vmap, *how)
            with recording_lock():
                graph = program.trace_along(trace, self._device.type).graph
            self._runnables[trace, size] = graph and Runnable(graph, self._outputs, self._compile)
        return self._runnables[trace, size]

    # Mapped programs.

    def _run_rows(self, program: Vmap, operands: Tensors, forward: list[Part]) -> list[Part] | None:
        parts: list[Part] = []
        # The forward pass has found which rows go together.
        groups = [part.rows[: part.wanted] for part in forward if part.rows is not None]
        pending = [_Group(rows) for rows in groups or [list(range(program.size))]]
        while pending:
            group = pending.pop()
            if trace := group.path or self.paths.next_to_try(group.turn, group.tried):
                pending += self._run_on_path(program, trace, operands, group, forward, parts)
                continue
            # On its own, a row may record its path for the others.
            first, *others = group.rows
            row = _taken(program, operands, first)
            is_hopeless = self.paths.routes.get(group.turn, ()) is None and not self.paths.may_grow
            alone = None if is_hopeless and group.turn else self._row.run(row, [])
            is_one_path = set(program.batched) <= set(program.linear_inputs)
            if alone is None and (is_one_path or not self.paths.traces):
                return None
            self.paths.note_route(group.turn, alone and self.paths.traces[0])  # type: ignore[arg-type]
            results = self._row.in_python(row) if alone is None else self._row.joined(alone)
            stacked = [y if i in program.summed else y[None] for i, y in self._each(results)]
            parts.append(Part([first], 1, stacked))
            pending += [group._replace(rows=others)] if others else []
        return parts

    def _run_on_path(
        self,
        program: Vmap,
        trace: Trace,
        operands: Tensors,
        group: _Group,
        forward: list[Part],
        parts: list[Part],
    ) -> list[_Group]:
        """Adds to `parts`, and returns the groups of rows that are left."""
        left: dict[Turn | None, list[int]] = collections.defaultdict(list)
        for batch, count in _batches(program, group.rows):
            given = operands if batch is None else _taken(program, operands, batch)
            try:
                parts.append(self._attempt(trace, given, batch, count, _among(forward, batch)))
            except (Busy, torch.OutOfMemoryError):
                raise
            except Exception as error:
                rows = range(count) if batch is None else batch
                turns = _turns(trace, error, len(rows))[:count]
                # What failed may not have been about rows at all.
                turns = turns if any(turns) else [(trace, "", None)] * count
                for row, turn in zip(rows, turns, strict=False):
                    left[turn].append(row)
            else:
                self.paths.note_route(group.turn, trace)
                if 2 * count > program.size:
                    self.paths.put_first(trace)
        tried = group.tried | {trace}
        return [
            _Group(rows, group.tried, group.turn, trace)
            if turn is None
            else _Group(rows, tried, group.turn or turn)
            for turn, rows in left.items()
        ]

    def _each(self, results: Tensors) -> Iterator[tuple[int, torch.Tensor]]:
        return zip(self._outputs, results, strict=True)

    def in_python(self, operands: Tensors) -> Tensors:
        self._python = self._python or self._build_python(self._program)
        return pick(self._python(*operands), self._outputs)

    def joined(self, parts: list[Part]) -> Tensors:
        """Returns the results for all rows."""
        program = self._program
        if not isinstance(program, Vmap) or (len(parts) == 1 and parts[0].rows is None):
            return parts[0].results
        rows = [row for part in parts for row in (part.rows or ())[: part.wanted]]
        order = torch.tensor(rows, device=self._device).argsort()
        results = []
        for n, position in enumerate(self._outputs):
            if position in program.summed:
                results.append(torch.stack([part.results[n] for part in parts]).sum(0))
            else:
                pieces = [part.results[n][: part.wanted] for part in parts]
                results.append(torch.cat(pieces).index_select(0, order))
        return results


def _among(forward: list[Part], rows: list[int] | None) -> Part | None:
    return next((part for part in forward if part.rows == rows), None)


def _taken(program: Vmap, operands: Tensors, rows: int | list[int]) -> Tensors:
    """Returns copies, since code that uses `as_strided` counts from the start of a storage."""
    taken = list(operands)
    for i in program.batched:
        taken[i] = operands[i][rows].clone(memory_format=torch.contiguous_format)
    return taken


def _batches(program: Vmap, rows: list[int]) -> list[tuple[list[int] | None, int]]:
    """Returns the rows for each run, and how many are wanted. Each number needs its own graph.

    So it rounds up to a power of two by repeating a row, unless that would spoil a sum.
    """
    count = len(rows)
    if count in (0, program.size):
        return [(None, count)] if rows else []
    if count < _LEAST_ROWS:
        return [([row], 1) for row in rows]
    if not program.summed:
        size = min(1 << (count - 1).bit_length(), program.size)
        return [([*rows, *[rows[-1]] * (size - count)], count)]
    size = 1 << (count.bit_length() - 1)
    return [(rows[:size], size), *_batches(program, rows[size:])]


def _turns(trace: Trace, error: Exception, size: int) -> list[Turn | None]:
    """Returns why each of so many rows has failed. None for one that others have failed for."""
    if not isinstance(error, BrokenAssumption):
        return [(trace, "", None)] * size
    found, why = error.found, str(error)
    if not isinstance(found, torch.Tensor):
        return [(trace, why, found)] * size
    if size == 1 or len(found) != size:
        return [(trace, why, None)] * size
    rows = found.reshape(size, -1)
    flags = (rows == error.expected).all(1).tolist()
    values = rows[:, 0].tolist()
    return [None if holds else (trace, why, x) for holds, x in zip(flags, values, strict=True)]
