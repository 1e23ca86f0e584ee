"""Runs each call, or each group of rows, on the graph of the path that it takes through the code.

A graph that checks an assumption says by failing that the call takes another path. That path is
then recorded from the call's own operands, and kept for later calls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.ir.graph import Graph, Value
from jaxtorch_prim.ir.kinds import BrokenAssumption, is_outside
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.passes.resuming import resumed
from jaxtorch_prim.programs.program import Indices, Program, pick
from jaxtorch_prim.programs.vmap import Vmap, innermost
from jaxtorch_prim.tracing.trace import Trace

# For one program: how many paths get a graph, how many of those may never have been taken again,
# and how many recordings may fail.
MOST_PATHS, _MOST_UNUSED, _MOST_FAILURES = 8, 3, 2
# Fewer rows than this run one by one, which spares a graph for that number.
_LEAST_ROWS = 3

Compile = Callable[[Graph], Callable[..., Tensors]]


class _Busy(Exception):
    """Another thread is recording, and may be waiting for this call's result."""


@contextlib.contextmanager
def _recording_lock() -> Iterator[None]:
    if not GLOBAL_GENERATORS.acquire(timeout=1):
        raise _Busy
    try:
        yield
    finally:
        GLOBAL_GENERATORS.release()


@dataclasses.dataclass
class Paths:
    """The traces of a program for one row. All its mapped forms and devices share them."""

    # The one that last served a call comes first. The list is replaced, and never changed.
    traces: list[Trace] = dataclasses.field(default_factory=list)
    unused: set[Trace] = dataclasses.field(default_factory=set)
    failures: int = 0

    @property
    def may_grow(self) -> bool:
        is_worth_it = len(self.unused) < _MOST_UNUSED and self.failures < _MOST_FAILURES
        return is_worth_it and len(self.traces) < MOST_PATHS

    def put_first(self, trace: Trace) -> None:
        if not self.traces or self.traces[0] is not trace:
            self.traces = [trace, *(other for other in self.traces if other is not trace)]


def paths_of(program: Program, device_type: str) -> Paths:
    return innermost(program).paths.setdefault(device_type, Paths())


class Part(NamedTuple):
    """What one run of a graph has computed."""

    # The rows that it was given, of which the first few are `wanted`. None stands for all.
    rows: list[int] | None
    wanted: int
    results: Tensors
    # The graph, and those of its values that a backward pass has asked for.
    runnable: "Runnable | None" = None
    kept: dict[Value, Any] | None = None


class Runnable:
    """One path's graph for one number of rows, and a function for each way that it is used."""

    def __init__(self, graph: Graph, outputs: Indices, compile: Compile) -> None:
        self._graph, self._outputs, self._compile = graph, pick(graph.outputs, outputs), compile
        self._wanted: tuple[Value, ...] = ()
        self._resumed: dict[Runnable, tuple[Graph, list[Value]]] = {}
        self._functions: dict[Runnable | None, tuple[tuple[Value, ...], Callable[..., Any]]] = {}

    def run(self, operands: Tensors, forward: Part | None) -> tuple[Tensors, dict[Value, Any]]:
        """`forward` ran on the same primal inputs. Also returns what later graphs want of this."""
        graph, source, wanted = self._graph, None, self._wanted
        if forward is not None and forward.runnable is not None and forward.kept is not None:
            shorter, taken = self._after(forward.runnable)
            if all(value in forward.kept for value in taken):
                graph, source = shorter, forward.runnable
                operands = [*operands, *(forward.kept[value] for value in taken)]
        built_for, function = self._functions.get(source, (None, None))
        if function is None or built_for is not wanted:
            with _recording_lock():
                function = self._compile(pruned(graph, [*self._outputs, *wanted]))
            self._functions[source] = wanted, function
        results, count = function(*operands), len(self._outputs)
        return results[:count], dict(zip(wanted, results[count:], strict=True))

    def _after(self, forward: "Runnable") -> tuple[Graph, list[Value]]:
        if forward not in self._resumed:
            self._resumed[forward] = resumed(self._graph, forward._graph)
            forward._wanted = tuple(dict.fromkeys([*forward._wanted, *self._resumed[forward][1]]))
        return self._resumed[forward]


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
        except _Busy:
            return None

    def _run_whole(self, operands: Tensors, forward: Part | None) -> list[Part] | None:
        for trace, is_new in self._traces(operands):
            try:
                part = self._attempt(trace, operands, None, 1, forward)
            except (_Busy, torch.OutOfMemoryError):
                raise
            except BrokenAssumption:
                self.wasted += 1
                self.paths.failures += is_new
            except Exception:
                # The Python gives PyTorch's own error, or catches it.
                self.wasted += 1
                self.paths.failures += is_new
                return None
            else:
                self.paths.put_first(trace)
                if is_new:
                    self.paths.unused.add(trace)
                return [part]
        return None

    def _traces(self, operands: Tensors) -> Iterator[tuple[Trace, bool]]:
        """Yields those that are known, and then a new one."""
        yield from ((trace, False) for trace in self.paths.traces)
        if not self.paths.may_grow:
            return
        trace = None
        with _recording_lock(), contextlib.suppress(Exception):  # The Python raises it again.
            trace = self._program.trace_path(self._device.type, operands)
        if trace and trace.graph and not any(is_outside(node.op) for node in trace.graph.nodes):
            yield trace, True
        else:
            self.paths.failures += 1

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
            with _recording_lock():
                graph = program.trace_along(trace, self._device.type).graph
            self._runnables[trace, size] = graph and Runnable(graph, self._outputs, self._compile)
        return self._runnables[trace, size]

    # Mapped programs.

    def _run_rows(self, program: Vmap, operands: Tensors, forward: list[Part]) -> list[Part] | None:
        parts: list[Part] = []
        # The forward pass has found which rows go together.
        groups = [part.rows[: part.wanted] for part in forward if part.rows is not None]
        for rows in groups or [list(range(program.size))]:
            tried: set[Trace] = set()
            while rows:
                if trace := next((t for t in self.paths.traces if t not in tried), None):
                    tried.add(trace)
                    rows = self._run_on_path(program, trace, operands, rows, forward, parts)
                    continue
                # On its own, the row may record its path for the others.
                row = _taken(program, operands, rows[0])
                alone = self._row.run(row, [])
                is_one_path = set(program.batched) <= set(program.linear_inputs)
                if alone is None and (is_one_path or not self.paths.traces):
                    return None
                results = self._row.in_python(row) if alone is None else self._row.joined(alone)
                stacked = [y if i in program.summed else y[None] for i, y in self._each(results)]
                parts.append(Part(rows[:1], 1, stacked))
                rows = rows[1:]
        return parts

    def _run_on_path(
        self,
        program: Vmap,
        trace: Trace,
        operands: Tensors,
        rows: list[int],
        forward: list[Part],
        parts: list[Part],
    ) -> list[int]:
        """Adds to `parts`, and returns the rows that take another path."""
        others: list[int] = []
        pending = _batches(program, rows)
        while pending:
            batch, count = pending.pop()
            given = operands if batch is None else _taken(program, operands, batch)
            wanted = list(range(count)) if batch is None else batch[:count]
            try:
                parts.append(self._attempt(trace, given, batch, count, _among(forward, batch)))
            except (_Busy, torch.OutOfMemoryError):
                raise
            except Exception as error:
                holds = _rows_that_hold(error, len(batch or wanted))[:count]
                holds = [False] * count if all(holds) else holds
                others += (row for row, flag in zip(wanted, holds, strict=True) if not flag)
                pending += _batches(program, [r for r, f in zip(wanted, holds, strict=True) if f])
        if 2 * len(others) < program.size <= 2 * len(rows):
            self.paths.put_first(trace)
        return sorted(others)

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


def _rows_that_hold(error: Exception, size: int) -> list[bool]:
    holds = error.holds if isinstance(error, BrokenAssumption) else None
    if holds is None or len(holds) != size:
        return [False] * size
    return holds.reshape(size, -1).all(1).tolist()
