"""Code that seeds torch itself draws the same numbers on every call, so they can be constants."""

import dataclasses

import torch

from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value
from jaxtorch_prim.programs.graphs.pruning import pruned
from jaxtorch_prim.programs.operators import map_leaves, operator
from jaxtorch_prim.programs.randomness import SeededDraw

aten = torch.ops.aten


def with_draws_as_constants(graph: Graph) -> Graph:
    """The graph as it is if any draw depends on values, since the later ones then do too."""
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
    """Its one tensor, if it has any, is filled in place or lends its shape."""
    assert node.overload is not None
    name, tensors = operator(node.overload).name, len(node.operands) - 1
    return isinstance(node.result, Value) and tensors <= name.endswith(("_", "_like"))


def _blank(value: Value) -> torch.Tensor:
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype)
