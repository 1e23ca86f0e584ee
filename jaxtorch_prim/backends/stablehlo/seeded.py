"""Code that seeds torch itself draws the same numbers on every call, so they can be constants."""

import dataclasses

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import SeededDraw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten


@graph_pass
def with_draws_as_constants(graph: Graph) -> Graph:
    """Returns the graph unchanged if any draw depends on values, since later ones then do too."""
    draws = [node for node in graph.nodes if isinstance(node.op, SeededDraw)]
    if not draws or not all(map(_reads_no_values, draws)):
        return graph
    # The recorder starts each run of draws with a copy of the generator's state.
    states = {
        node.result.storage: graph.constants[node.args[0]].clone()
        for node in graph.nodes
        if node.op is aten.clone.default
        and node.args[0] in graph.constants
        and any(draw.args[0].storage is node.result.storage for draw in draws)
    }
    if not all(draw.args[0].storage in states for draw in draws):
        return graph
    constants, replaced = dict(graph.constants), {}
    for node in draws:
        args, kwargs = map_leaves(_blank, (node.args[1:], node.kwargs), Value)
        drawn = dataclasses.replace(node.result, storage=object())
        constants[drawn] = node.op(states[node.args[0].storage], *args, **kwargs)
        writes = node.writes & {node.result.storage}
        op, args = (aten.copy_, (node.args[1], drawn)) if writes else (aten.clone, (drawn,))
        replaced[node] = Node(op.default, args, {}, node.result, writes)
    nodes = [replaced.get(node, node) for node in graph.nodes]
    return pruned(Graph(graph.inputs, constants, nodes, graph.outputs), graph.outputs)


def _reads_no_values(node: Node) -> bool:
    """Whether its one tensor, if it has any, is only filled in place or lends its shape."""
    is_filled = node.overload in table.RANDOM_LIKE or any(
        v.storage in node.writes for v in node.results
    )
    return isinstance(node.result, Value) and len(node.operands) - 1 <= is_filled


def _blank(value: Value) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype)
