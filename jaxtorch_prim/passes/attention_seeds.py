"""Spares a backward graph from running attention again only to learn its seeds.

Memory-efficient attention leaves its dropout's seeds on the host, so they cannot be residuals as
its other results are. They depend on the generator alone, so the same draw on a single token gives
the same seeds.
"""

import dataclasses

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.verify import graph_pass

# Batch, heads, tokens, and the narrowest head that the kernel takes in any dtype.
_ONE_TOKEN = 1, 1, 1, 8


@graph_pass
def with_seeds_from_one_token(graph: Graph) -> Graph:
    """Shrinks each such attention whose results, but for the seeds, come from residuals."""
    nodes = []
    for node in graph.nodes:
        is_seeded = isinstance(node.op, Draw) and node.op.op in table.SEEDS_ON_HOST
        if is_seeded and node.result[0] is None and node.result[1] is None:
            key, query, _, _, _, *settings = node.args
            token = query.row_major(_ONE_TOKEN)
            options = {"dtype": token.dtype, "device": token.device}
            nodes.append(Node(torch.ops.aten.empty.memory_format, ([*_ONE_TOKEN],), options, token))
            node = dataclasses.replace(node, args=(key, token, token, token, None, *settings))
        nodes.append(node)
    if len(nodes) == len(graph.nodes):
        return graph
    return pruned(dataclasses.replace(graph, nodes=nodes), graph.outputs)
