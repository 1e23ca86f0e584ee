"""Adds the gradients of a tensor's slices into one tensor.

Autograd pads each with zeros to the whole size, and adds those. For `q, k, v = x[0], x[1], x[2]`
that is three times the work, and for a loop over `x[t]` it is quadratic.
"""

import collections
import dataclasses
from collections.abc import Callable

import torch

from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten

# The view that each operator is the gradient of. It takes the same arguments after the shape.
_VIEWS: dict[object, Callable[..., torch.Tensor]] = {
    aten.select_backward.default: aten.select.int,
    aten.slice_backward.default: aten.slice.Tensor,
}

# Each addition in a sum, and the padding nodes whose results it adds.
_Sum = dict[Node, list[Node]]


@graph_pass
def with_slices_added_in_place(graph: Graph) -> Graph:
    """Returns a graph with the same bits: each element gets the same additions, but for zeros."""
    replacements: dict[Node, list[Node]] = {}
    for result, additions in _sums(graph).items():
        total = dataclasses.replace(result)
        for addition, paddings in additions.items():
            replacements[addition] = [node for one in paddings for node in _added(one, total)]
        options = {"dtype": total.dtype, "device": total.device}
        zeros = Node(aten.zeros.default, (list(total.shape),), options, total)
        replacements[next(iter(additions))].insert(0, zeros)
        replacements[addition].append(Node(aten.alias.default, (total,), {}, result))
    if not replacements:
        return graph
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return pruned(dataclasses.replace(graph, nodes=nodes), graph.outputs)


def _sums(graph: Graph) -> dict[Value, _Sum]:
    """Finds the sums of padded slices whose terms nothing else reads, by their results."""
    read = [*(value for node in graph.nodes for value in node.operands), *graph.outputs]
    readers, written = collections.Counter(value.storage for value in read), graph.written
    paddings = {
        node.result: node
        for node in graph.nodes
        if node.op in _VIEWS and not node.kwargs and node.args[0].storage not in written
    }
    sums: dict[Value, _Sum] = {}
    for node in graph.nodes:
        if node.op is not aten.add.Tensor or node.kwargs or len(terms := node.operands) != 2:
            continue
        result = node.result
        if not (result.dtype.is_floating_point and result.is_row_major and result.span):
            continue
        if any(term.layout != result.layout or readers[term.storage] != 1 for term in terms):
            continue
        added = [paddings[term] for term in terms if term in paddings]
        earlier = next((term for term in terms if term in sums), None)
        if earlier is not None and added:
            sums[result] = sums.pop(earlier)
            sums[result][node] = added
        # Where both held -0.0 the sum would too, and a sum that starts from 0.0 never does.
        elif len(added) == 2 and _are_apart(*added):
            sums[result] = {node: added}
    return sums


def _are_apart(first: Node, second: Node) -> bool:
    (axis, these), (other_axis, those) = _covered(first), _covered(second)
    fewer, more = sorted((these, those), key=len)
    return axis == other_axis and not any(position in more for position in fewer)


def _covered(padding: Node) -> tuple[int, range]:
    """Returns the axis, and the positions along it that are not padding."""
    _, shape, axis, *where = padding.args
    positions = range(shape[axis])
    part = positions[slice(*where)] if len(where) > 1 else positions[where[0] :][:1]
    return axis % len(shape), part


def _added(padding: Node, total: Value) -> list[Node]:
    op, (gradient, _, *where) = _VIEWS[padding.op], padding.args
    like = op(total.on_meta(), *where)
    part = dataclasses.replace(
        total, shape=tuple(like.shape), strides=like.stride(), offset=int(like.storage_offset())
    )
    writes = frozenset([total.storage])
    return [
        Node(op, (total, *where), {}, part),
        Node(aten.add_.Tensor, (part, gradient), {}, dataclasses.replace(part), writes),
    ]
