"""Whether a graph is too small for torch's CPU threads to help."""

import math

from jaxtorch_prim.programs.graphs.graph import Graph, Node

# Around these sizes, one thread is as quick as two that are awake.
_MOST_ELEMENTS = 1 << 16
_MOST_MULTIPLICATIONS = 1 << 21
_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
# Parts of the names of operators that may combine any element of one operand with any of another.
_ALL_PAIRS = ("convolution", "attention", "dist", "rnn", "_trilinear", "linalg", "_mm")


def is_small(graph: Graph) -> bool:
    """By shapes, and never by timing: the number of threads can change a sum's rounding."""
    return all(_is_small(node) for node in graph.nodes if not getattr(node.op, "is_view", False))


def _is_small(node: Node) -> bool:
    sizes = sorted(math.prod(value.shape) for value in (*node.operands, *node.results))
    if node.is_foreign or max(sizes, default=0) > _MOST_ELEMENTS:
        return False
    name = node.name.removesuffix("_")
    if name in _MATRIX_PRODUCTS:
        left, right = node.args[-2:]
        return math.prod(left.shape) * right.shape[-1] <= _MOST_MULTIPLICATIONS
    is_dense_work = any(part in name for part in _ALL_PAIRS)
    return not is_dense_work or math.prod(sizes[-2:]) <= _MOST_MULTIPLICATIONS
