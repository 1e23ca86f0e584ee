"""Computes once what a graph computes twice, as higher derivatives often do."""

import dataclasses
from collections.abc import Hashable

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import within_rows
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten


@graph_pass
def without_repeats(graph: Graph) -> Graph:
    """Drops each node that repeats an earlier one, and each `cat` that changes nothing.

    It leaves alone all memory that is written to or read by explicit strides.
    """
    fixed = graph.written | graph.addressed_by_stride
    # A custom operator could tell that two of its arguments have become one.
    fixed.update(v.storage for node in graph.nodes if node.is_foreign for v in node.operands)
    same: dict[Value, Value] = {}
    storages: dict[object, object] = {}
    earlier: dict[Hashable, list[Value]] = {}
    nodes = []
    for original in graph.nodes:
        for value in original.results:
            if value.storage in storages:
                same[value] = value.in_storage(storages[value.storage])
        node = original.renamed(same)
        if _is_pure(node) and fixed.isdisjoint(v.storage for v in (*node.operands, *node.results)):
            signature = _signature(node)
            twins = earlier.get(signature, node.operands if node.op is aten.cat.default else [])
            if twins and [v.layout for v in twins] == [v.layout for v in node.results]:
                for old, new in zip(original.results, twins, strict=True):
                    same[old] = new
                    if old.storage is not new.storage:
                        storages[old.storage] = new.storage
                continue
            earlier[signature] = node.results
        nodes.append(node)
    outputs = [same.get(value, value) for value in graph.outputs]
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs)


def _is_pure(node: Node) -> bool:
    """A draw is pure too, since its key and number decide it."""
    op = within_rows(node.op)
    is_known = isinstance(op, Draw) or (
        isinstance(op, OpOverload) and op not in table.UNINITIALISED
    )
    return is_known and bool(node.results) and not node.is_foreign


def _signature(node: Node) -> Hashable:
    """Equal for two nodes that make the same call, and keep the same results of it."""
    call = (*node.args, node.kwargs or None, node.result)
    return node.op, frozen(call, Value, lambda _: None), *node.operands
