"""Has the draws that need their key on the host share one copy of it."""

import dataclasses

import torch

from jaxtorch_prim._compat.torch_operators import TO_COPY
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import within_rows
from jaxtorch_prim.ir.verify import graph_pass

_HOST = torch.device("cpu")


def draws_on_host(node: Node) -> bool:
    draw = within_rows(node.op)
    return isinstance(draw, Draw) and not draw.is_on_device(*node.args, **node.kwargs)


@graph_pass
def with_one_read_of_keys(graph: Graph) -> Graph:
    """Each draw would otherwise wait for the GPU."""
    copies: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if draws_on_host(node) and (key := node.args[0]).device != _HOST:
            if key not in copies:
                copies[key] = dataclasses.replace(key.row_major(), device=_HOST)
                nodes.append(Node(TO_COPY, (key,), {"device": _HOST}, copies[key]))
            node = dataclasses.replace(node, args=(copies[key], *node.args[1:]))
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes) if copies else graph
