"""Whether a graph is too small for torch's CPU threads to help."""

import math

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node

# Around these sizes, one thread is as quick as two that are awake.
_MOST_ELEMENTS = 1 << 16
_MOST_MULTIPLICATIONS = 1 << 21


def is_small(graph: Graph) -> bool:
    """Decides by shapes, and never by timing: the number of threads can change a sum's rounding."""
    if graph.is_varying:
        return False
    return all(
        is_small_node(node) for node in graph.nodes if not getattr(node.op, "is_view", False)
    )


def is_small_node(node: Node) -> bool:
    sizes = sorted(math.prod(value.shape) for value in (*node.operands, *node.results))
    if node.is_foreign or max(sizes, default=0) > _MOST_ELEMENTS:
        return False
    if node.op in table.MATRIX_PRODUCTS:
        left, right = node.args[-2:]
        return math.prod(left.shape) * right.shape[-1] <= _MOST_MULTIPLICATIONS
    is_dense_work = node.overload in table.ALL_PAIRS or node.overload in table.MATRIX_PRODUCTS
    return not is_dense_work or math.prod(sizes[-2:]) <= _MOST_MULTIPLICATIONS
