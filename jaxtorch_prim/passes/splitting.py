"""Splits a graph at its `Outside` nodes, into graphs that hand whole tensors to one another.

A view cannot cross from one to the next. The tensor that it is a view of crosses, with its axes in
memory order, and the next graph takes the view again. So every value keeps its traced layout.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_operators import TO_COPY
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import is_outside, resized_storages, returned_operand
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes.functionalise import functionalised

aten = torch.ops.aten


class Step(NamedTuple):
    """Arrays are numbered: the whole graph's inputs, and then each step's results in turn."""

    work: Graph | Node
    reads: list[int]


@graph_pass
def split_at_outside_calls(graph: Graph, device_type: str) -> tuple[list[Step], list[int]]:
    """Returns the steps, and the numbers of the arrays that are the graph's outputs."""
    if not _writes_are_plain(graph):
        graph = functionalised(graph, device_type, lambda node: bool(node.writes))
    return _Splitter(graph, torch.device(device_type)).run()


def _writes_are_plain(graph: Graph) -> bool:
    """Whether each storage that is written to is all of one dense tensor, which keeps its size."""
    bases = [base for node in graph.nodes for base in node.allocations]
    owners, written = collections.Counter(base.storage for base in bases), graph.written
    return not any(map(resized_storages, graph.nodes)) and all(
        base.is_dense and owners[base.storage] == 1 for base in bases if base.storage in written
    )


class _Splitter:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device = graph, device
        self.producers = {value: node for node in graph.nodes for value in node.results}
        # The array that holds the present contents of each base.
        self.arrays = {value: i for i, value in enumerate(graph.inputs)}
        self._count = len(graph.inputs)
        self._steps: list[Step] = []
        self._runs: list[list[Node]] = [[]]
        self._calls: list[Node] = []
        for node in graph.nodes:
            if is_outside(node.op):
                self._calls.append(node)
                self._runs.append([])
            else:
                self._runs[-1].append(node)
        # For each storage, the last run that reads it, and the last that allocates or changes it.
        self._last_read: dict[object, int] = {}
        self._last_change: dict[object, int] = {}
        for number, run in enumerate(self._runs):
            for node in (*run, *self._calls[number : number + 1]):
                self._last_read.update((value.storage, number) for value in node.operands)
                changed = (*node.writes, *(value.storage for value in node.allocations))
                self._last_change.update(dict.fromkeys(changed, number + is_outside(node.op)))

    def run(self) -> tuple[list[Step], list[int]]:
        last, finals = len(self._calls), dict[Value, int]()
        for number, run in enumerate(self._runs):
            outputs = self.graph.outputs
            due = [v for v in outputs if self._last_change.get(v.storage, last) == number]
            operands = self._calls[number].operands if number < last else []
            found = self._add_run(number, run, [*operands, *due])
            finals.update((value, found[value]) for value in due)
            if number < last:
                call = self._calls[number]
                made = self._add(call, [found[value] for value in operands], call.results)
                self.arrays.update(zip(call.results, made, strict=True))
        return self._steps, [finals[value] for value in self.graph.outputs]

    def _add_run(self, number: int, run: Sequence[Node], wanted: list[Value]) -> dict[Value, int]:
        """Returns the arrays that hold the wanted values after these nodes."""
        piece = _Piece(self, {storage for node in run for storage in node.writes})
        for node in run:
            piece.add(node)
        stale = piece.written
        found = {
            value: self.arrays[value]
            for value in wanted
            if value in self.arrays and value.storage not in stale and value.is_row_major
        }
        if wanted and any(node.is_check for node in run):
            # XLA would drop a piece that has no result, and its checks with it.
            found.pop(wanted[0], None)
        direct = [value for value in dict.fromkeys(wanted) if value not in found]
        bases = [
            base
            for base in piece.bases
            if max(self._last_read.get(base.storage, 0), self._last_change.get(base.storage, 0))
            > number
            and (base not in self.arrays or base.storage in stale)
        ]
        outputs = [*map(piece.own, direct), *map(piece.in_memory_order, bases)]
        if distinct := list(dict.fromkeys(outputs)):
            graph = Graph(piece.inputs, piece.constants, piece.nodes, distinct)
            made = dict(zip(distinct, self._add(graph, piece.reads, distinct), strict=True))
            numbers = [made[value] for value in outputs]
            found.update(zip(direct, numbers, strict=False))
            self.arrays.update(zip(bases, numbers[len(direct) :], strict=True))
        return found

    def _add(self, work: Graph | Node, reads: list[int], results: Sequence[Value]) -> range:
        self._steps.append(Step(work, reads))
        self._count += len(results)
        return range(self._count - len(results), self._count)


class _Piece:
    """Builds one graph. It has its own Values, since a base that comes in has a new storage."""

    def __init__(self, splitter: _Splitter, written: set[object]) -> None:
        self._splitter, self.written = splitter, written
        self.inputs: list[Value] = []
        self.reads: list[int] = []
        self.constants: dict[Value, torch.Tensor] = {}
        self.nodes: list[Node] = []
        self.bases: list[Value] = []
        self._own: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        args, kwargs = map_leaves(self.own, (node.args, node.kwargs), Value)
        result = map_leaves(dataclasses.replace, node.result, Value)
        self.nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs, result=result))
        self._own.update(zip(node.results, self.nodes[-1].results, strict=True))
        self.bases += node.allocations

    def own(self, value: Value) -> Value:
        if value not in self._own:
            self._bring(value)
        return self._own[value]

    def _bring(self, value: Value) -> None:
        splitter = self._splitter
        if value in splitter.graph.constants:
            self.constants[value], self._own[value] = splitter.graph.constants[value], value
        elif value in splitter.arrays:
            self._take(value)
        elif (producer := splitter.producers[value]).writes:
            self._own[value] = self.own(returned_operand(producer, value))
        else:
            self.add(producer)

    def _take(self, base: Value) -> None:
        order, device = _order(base), self._splitter.device
        passed = dataclasses.replace(base.permuted(order).row_major(), storage=base.storage)
        given = passed
        if base.storage in self.written or base.device.type != device.type:
            given = dataclasses.replace(passed, storage=object(), device=device)
            options = {"device": base.device} if base.device.type != device.type else {}
            op = TO_COPY if options else aten.clone.default
            self.nodes.append(Node(op, (given,), options, passed))
        self.inputs.append(given)
        self.reads.append(self._splitter.arrays[base])
        self.bases.append(base)
        self._own[base] = self._permuted(passed, sorted(range(len(order)), key=order.__getitem__))

    def in_memory_order(self, base: Value) -> Value:
        return self._permuted(self._own[base], _order(base))

    def _permuted(self, value: Value, order: Iterable[int]) -> Value:
        if (order := list(order)) == sorted(order):
            return value
        self.nodes.append(Node(aten.permute.default, (value, order), {}, value.permuted(order)))
        return self.nodes[-1].result


def _order(base: Value) -> Sequence[int]:
    return range(len(base.shape)) if base.is_row_major else base.memory_order
