"""Moves whole rows where the code broadcasts a vector of indices, as graph libraries do.

PyTorch's kernels notice such an index by its strides. A compiler would read it for each element.
"""

import dataclasses

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten

_BY_ROWS: dict[object, OpOverload] = {
    aten.gather.default: aten.index_select.default,
    aten.scatter_add.default: aten.index_add.default,
    aten.scatter_add_.default: aten.index_add_.default,
}


@graph_pass
def with_whole_rows(graph: Graph) -> Graph:
    """Takes a graph of fixed sizes."""
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += _by_rows(node) if _moves_rows(node) else [node]
    return dataclasses.replace(graph, nodes=nodes)


def _moves_rows(node: Node) -> bool:
    if node.op not in _BY_ROWS or len(node.args[2].shape) < 2:
        return False
    x, dim, index = node.args[:3]
    sources = node.operands[2:]
    others = [axis for axis in range(len(x.shape)) if axis != dim % len(x.shape)]
    return (
        0 not in index.shape
        and node.result.is_row_major
        and all(source.shape == index.shape for source in sources)
        and all(index.shape[axis] == x.shape[axis] for axis in others)
        and all(index.strides[axis] == 0 or index.shape[axis] == 1 for axis in others)
    )


def _by_rows(node: Node) -> list[Node]:
    x, dim, index = node.args[:3]
    dim %= len(x.shape)
    nodes = []
    for axis in reversed(range(len(x.shape))):
        if axis != dim:
            nodes.append(Node(aten.select.int, (index, axis, 0), {}, _without_axis(index, axis)))
            index = nodes[-1].result
    args = x, dim, index, *node.operands[2:]
    return [*nodes, dataclasses.replace(node, op=_BY_ROWS[node.op], args=args, kwargs={})]


def _without_axis(value: Value, axis: int) -> Value:
    return value.permuted([i for i in range(len(value.shape)) if i != axis])
