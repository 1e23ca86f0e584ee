"""Removes the work that no output needs."""

import dataclasses
from collections.abc import Sequence

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.verify import graph_pass


@graph_pass
def pruned(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """The graph with these outputs, the checks, and only what those depend on."""
    nodes = needed(graph.nodes, outputs)
    used = set(outputs)
    for node in nodes:
        used.update(node.operands)
    constants = {value: tensor for value, tensor in graph.constants.items() if value in used}
    kept = [_without_unused_gradients(node, used) for node in nodes]
    return Graph(graph.inputs, constants, kept, list(outputs))


def needed(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Returns the checks, and the nodes that they or the outputs depend on."""
    used = set(outputs)
    read = {value.storage for value in outputs}
    kept = []
    for node in reversed(nodes):
        if not used.isdisjoint(node.results) or not read.isdisjoint(node.writes) or node.is_check:
            kept.append(node)
            used.update(node.operands)
            for value in node.operands:
                read.add(value.storage)
    return kept[::-1]


def _without_unused_gradients(node: Node, used: set[Value]) -> Node:
    """Backward operators with several results take a mask of the ones to compute."""
    if not isinstance(node.result, tuple) or not isinstance(node.op, OpOverload):
        return node
    position = operator(node.op).positions.get("output_mask", len(node.args))
    if position >= len(node.args) or len(node.args[position]) != len(node.result):
        return node
    # cuDNN's recurrent kernel has a list of results, and computes each from the one before.
    if any(isinstance(value, list) for value in node.result):
        return node
    result = tuple(value if value in used else None for value in node.result)
    mask = [on and value is not None for on, value in zip(node.args[position], result, strict=True)]
    args = (*node.args[:position], mask, *node.args[position + 1 :])
    return dataclasses.replace(node, args=args, result=result)
