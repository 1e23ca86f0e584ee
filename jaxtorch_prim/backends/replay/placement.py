"""Decides whose memory a graph's values live in: XLA's result buffers, or a dead value's."""

import collections
import dataclasses

import torch

from jaxtorch_prim._compat.torch_operators import (
    LAZY_ZEROS,
    OpOverload,
)
from jaxtorch_prim.backends.replay import out_variants
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.runtime.plan import Placement

aten = torch.ops.aten

# Smaller results cost less when the handler copies them all at the end.
_EARLY_COPY_BYTES = 256 << 10


@graph_pass
def placed(graph: Graph, buffers_on: str | None) -> tuple[Graph, Placement]:
    """Returns a graph that is fit only to replay: its nodes write where `writes` does not say.

    `buffers_on` is the device type of XLA's result buffers, or None if there are none to use.
    """
    # A custom operator could keep a buffer. Results computed from lazy zeros may have no memory.
    if any(node.is_foreign or node.op is LAZY_ZEROS for node in graph.nodes):
        return graph, Placement()
    placer = _Placer(graph, buffers_on)
    nodes = [new for number, node in enumerate(graph.nodes) for new in placer.rewrite(number, node)]
    buffers = dict(sorted(placer.buffers.items()))
    layouts = {
        i: graph.outputs[i].memory_order for i in buffers if not graph.outputs[i].is_row_major
    }
    rewritten = dataclasses.replace(graph, inputs=[*graph.inputs, *buffers.values()], nodes=nodes)
    return rewritten, Placement(tuple(buffers), layouts, placer.aliases)


class _Placer:
    def __init__(self, graph: Graph, buffers_on: str | None) -> None:
        self.buffers: dict[int, Value] = {}
        self.aliases: dict[int, int] = {}
        self._graph, self._written = graph, graph.written
        self._operand_numbers = {value: i for i, value in enumerate(graph.inputs)}
        self._returned = {value.storage for value in graph.outputs}
        self._readers: dict[object, list[int]] = collections.defaultdict(list)
        self._makers: dict[object, list[Node]] = collections.defaultdict(list)
        self._irregular: set[object] = set()
        for number, node in enumerate(graph.nodes):
            for value in node.allocations:
                self._makers[value.storage].append(node)
            for value in node.operands:
                self._readers[value.storage].append(number)
                if node.op in table.LAZY_VIEWS or _hides_aliasing(node):
                    self._irregular.add(value.storage)
        self._positions = {
            value.storage: position
            for position, value in reversed(list(enumerate(graph.outputs)))
            if value.is_dense and value.span and value.device.type == buffers_on
        }
        self._flat_buffers: dict[int, Value] = {}
        for number, node in reversed(list(enumerate(graph.nodes))):
            self._pass_buffer_back(number, node)

    def _pass_buffer_back(self, number: int, node: Node) -> None:
        """Has the operand that dies in making a large result be made in that result's buffer."""
        donor = self._dead_operand(number, node)
        if donor is None or donor.span * donor.dtype.itemsize <= _EARLY_COPY_BYTES:
            return
        (maker,) = self._makers[donor.storage]
        base = next(value for value in maker.allocations if value.storage is donor.storage)
        position = self._position(node.results[0])
        fills_it = base.is_dense and (base.span, base.dtype) == (donor.span, donor.dtype)
        if position is not None and fills_it and maker.op not in table.COPIES:
            pairs = (node, node.results[0]), (maker, base)
            if all(out_variants.into(step, {value: value}) for step, value in pairs):
                self._positions[donor.storage] = position

    def rewrite(self, number: int, node: Node) -> list[Node]:
        bases = {base: i for base in node.allocations if (i := self._position(base)) is not None}
        if not bases:
            donor = self._dead_operand(number, node)
            return [(donor and out_variants.into(node, {node.results[0]: donor})) or node]
        return self._computed_in_place(node, bases) or self._copied(node, bases)

    def _position(self, base: Value) -> int | None:
        """The result that is all of this value's memory."""
        position = self._positions.get(base.storage)
        if position is None or len(self._makers[base.storage]) > 1:
            return None
        output = self._graph.outputs[position]
        is_whole = base.is_dense and (base.span, base.dtype) == (output.span, output.dtype)
        return position if is_whole and base.storage not in self._irregular else None

    def _buffer_as(self, base: Value, position: int) -> tuple[Value, Value, list[Node]]:
        """The handler's row-major tensor over a result buffer, and its view as `base`."""
        made = base.row_major(self._graph.outputs[position].shape)
        buffer = self._flat_buffers.setdefault(position, made)
        if (base.shape, base.strides) == (buffer.shape, buffer.strides):
            return buffer, buffer, []
        view = dataclasses.replace(base, storage=buffer.storage)
        args = buffer, list(base.shape), list(base.strides)
        return buffer, view, [Node(aten.as_strided.default, args, {}, view)]

    def _computed_in_place(self, node: Node, bases: dict[Value, int]) -> list[Node]:
        buffers, views, nodes = {}, {}, []
        for base, position in bases.items():
            buffers[position], views[base], viewing = self._buffer_as(base, position)
            nodes += viewing
        if (operand := self._updated_operand(node, position)) is not None:
            self.aliases[operand] = position
            direct: Node | None = Node(aten.alias.default, (views[base],), {}, node.result)
        else:
            direct = out_variants.into(node, views)
        if direct is None:
            return []
        self.buffers |= buffers
        return [*nodes, direct]

    def _updated_operand(self, node: Node, position: int) -> int | None:
        """The operand that is copied only to be written to. XLA skips that copy where it can."""
        if node.op is not aten.clone.default or node.result.storage not in self._written:
            return None
        source, output = node.args[0], self._graph.outputs[position]
        is_alike = all(v.shape == source.shape and v.is_row_major for v in (node.result, output))
        is_spare = len(self._readers[source.storage]) == 1 and source.storage not in self._returned
        return self._operand_numbers.get(source) if is_alike and is_spare else None

    def _copied(self, node: Node, bases: dict[Value, int]) -> list[Node]:
        """Moves large results at once: while they are in cache, and before more are made."""
        temporaries, moves = {}, []
        for base, position in bases.items():
            if base.span * base.dtype.itemsize > _EARLY_COPY_BYTES:
                self.buffers[position], view, viewing = self._buffer_as(base, position)
                temporaries[base] = dataclasses.replace(base, storage=object())
                move = Function(out_variants.moved)
                moves += [*viewing, Node(move, (view, temporaries[base]), {}, base)]
        result = map_leaves(lambda value: temporaries.get(value, value), node.result, Value)
        return [dataclasses.replace(node, result=result), *moves]

    def _dead_operand(self, number: int, node: Node) -> Value | None:
        if node.op not in table.ONE_PASS or not node.allocations:
            return None
        result, operands = node.results[0], node.operands
        for value in operands:
            storage, makers = value.storage, self._makers.get(value.storage, ())
            if (
                self._readers[storage][-1] == number
                and len(makers) == 1
                and makers[0].op in table.RETURNS_OWN_MEMORY
                and storage not in self._returned
                and storage not in self._irregular
                and value.layout == result.layout
                and all(other is value for other in operands if other.storage is storage)
            ):
                return value
        return None


def _hides_aliasing(node: Node) -> bool:
    """Whether it may alias, resize or replace an operand's memory without the graph showing it."""
    changes_layout = isinstance(node.op, OpOverload) and operator(node.op).changes_only_layout
    return changes_layout or node.op in table.HIDDEN_VIEWS
