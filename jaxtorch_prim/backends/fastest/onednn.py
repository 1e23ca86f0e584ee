"""Replays a graph with oneDNN's kernel for the products of a few rows with a large matrix.

Such products fill a decoder's steps. On some processors the BLAS takes twice as long for them.
"""

import dataclasses

import torch

from jaxtorch_prim._compat.torch_operators import has_onednn_linear, onednn_linear
from jaxtorch_prim.backends.replay.backend import ReplayBackend
from jaxtorch_prim.ir.graph import Graph, Node
from jaxtorch_prim.ir.kinds import Function
from jaxtorch_prim.passes.workload import is_small_node

aten = torch.ops.aten

_MOST_ROWS = 64


class OneDnnBackend(ReplayBackend):
    def simplified(self, graph: Graph) -> Graph:
        graph = super().simplified(graph)
        nodes = [_by_onednn(node) if suits_onednn(node) else node for node in graph.nodes]
        return dataclasses.replace(graph, nodes=nodes)


def suits_onednn(node: Node) -> bool:
    if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *biases, rows, matrix = node.args
    return (
        (rows.device.type, rows.dtype) == ("cpu", torch.float32)
        and all(type(size) is int and size > 0 for size in (*rows.shape, *matrix.shape))
        and rows.shape[0] <= _MOST_ROWS
        and matrix.is_dense
        and all(bias.shape == matrix.shape[1:] for bias in biases)
        and not is_small_node(node)
        and has_onednn_linear()
    )


def _by_onednn(node: Node) -> Node:
    *biases, rows, matrix = node.args
    return dataclasses.replace(node, op=Function(_product, node.op), args=(rows, matrix, *biases))


def _product(
    rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return onednn_linear(rows.contiguous(), matrix.T, None if bias is None else bias.contiguous())


ONEDNN = OneDnnBackend("onednn", needs_graph=False)
