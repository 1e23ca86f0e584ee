"""One path's graph as a function, which may take over values from a forward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.ir.graph import Graph, Value
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.passes.resuming import resumed
from jaxtorch_prim.programs.program import Indices, pick

Compile = Callable[[Graph], Callable[..., Tensors]]


class Busy(Exception):
    """Another thread is recording, and may be waiting for this call's result."""


@contextlib.contextmanager
def recording_lock() -> Iterator[None]:
    if not GLOBAL_GENERATORS.acquire(timeout=1):
        raise Busy
    try:
        yield
    finally:
        GLOBAL_GENERATORS.release()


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
            with recording_lock():
                function = self._compile(pruned(graph, [*self._outputs, *wanted]))
            self._functions[source] = wanted, function
        results, count = function(*operands), len(self._outputs)
        return results[:count], dict(zip(wanted, results[count:], strict=True))

    def _after(self, forward: "Runnable") -> tuple[Graph, list[Value]]:
        if forward not in self._resumed:
            self._resumed[forward] = resumed(self._graph, forward._graph)
            forward._wanted = tuple(dict.fromkeys([*forward._wanted, *self._resumed[forward][1]]))
        return self._resumed[forward]
