"""Uses the quicker kernels for indices that `nonzero` has found, and that so are in range.

`x[i]` and its derivative allow negative indices and any number of them. `index_select` and
`index_add` give the same bits in half the time.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten

# Returns the node that made a value, or None if something writes to that.
Producer = Callable[[Value], Node | None]


def axis_size(producer: Producer, index: Value, column: int | None = None) -> Any:
    """Returns the size of the axis that these indices are known to be positions in, or None."""
    node = producer(index)
    if node is None:
        return None
    if node.op is aten.nonzero.default:
        shape = node.args[0].shape
        return shape[column] if column is not None else shape[0] if len(set(shape)) == 1 else None
    if node.name in ("select", "unbind") and node.args[1:2] == (1,):
        column = node.args[2] if node.name == "select" else node.results.index(index)
        return axis_size(producer, node.args[0], column if type(column) is int else None)
    return axis_size(producer, node.args[0]) if node.op in table.REARRANGES else None


def adds_whole_slices(node: Node, axis: int) -> bool:
    """Whether this `index_put` with one index is an `index_add`. A GPU's would add in any order."""
    source, indices, values, *accumulates = node.args
    shape = *source.shape[:axis], *indices[axis].shape, *source.shape[axis + 1 :]
    is_plain = source.device.type == "cpu" and source.dtype in (torch.float32, torch.float64)
    return accumulates == [True] and values.shape == shape and is_plain


@graph_pass
def with_plain_positions(graph: Graph) -> Graph:
    if not graph.is_varying:
        return graph
    written = graph.written
    producers = {v: node for node in graph.nodes for v in node.results if v.storage not in written}

    def simplified(node: Node) -> Node:
        if node.op not in (aten.index.Tensor, aten.index_put.default):
            return node
        source, (*skipped, index) = node.args[:2]
        if any(skipped) or len(index.shape) != 1 or axis_size(producers.get, index) is None:
            return node
        args = source, len(skipped), index
        if node.op is aten.index.Tensor:
            return dataclasses.replace(node, op=aten.index_select.default, args=args, kwargs={})
        if not adds_whole_slices(node, len(skipped)):
            return node
        with_values = *args, node.args[2]
        return dataclasses.replace(node, op=aten.index_add.default, args=with_values, kwargs={})

    return dataclasses.replace(graph, nodes=[*map(simplified, graph.nodes)])
