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

# Each addition in a sum, and the padding nodes whose results it adds. The first has none if it
# stays as it is.
_Sum = dict[Node, list[Node]]


@graph_pass
def with_slices_added_in_place(graph: Graph) -> Graph:
    """Returns a graph with the same bits: it skips only additions of 0.0 that change nothing."""
    replacements: dict[Node, list[Node]] = {}
    for result, additions in _sums(graph).items():
        first, last, total = next(iter(additions)), [*additions][-1], dataclasses.replace(result)
        for addition, paddings in additions.items():
            replacements[addition] = [node for one in paddings for node in _added(one, total)]
        options = {"dtype": total.dtype, "device": total.device}
        zeros = Node(aten.zeros.default, (list(total.shape),), options, total)
        start = zeros if additions[first] else dataclasses.replace(first, result=total)
        replacements[first].insert(0, start)
        replacements[last].append(Node(aten.alias.default, (total,), {}, result))
    if not replacements:
        return graph
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return pruned(dataclasses.replace(graph, nodes=nodes), graph.outputs)


def _sums(graph: Graph) -> dict[Value, _Sum]:
    """Finds the sums that padded slices can be added to in place, by their results.

    Adding 0.0 changes only -0.0. A sum has none left once it has two slices that do not meet.
    """
    read = [*(value for node in graph.nodes for value in node.operands), *graph.outputs]
    readers, written = collections.Counter(value.storage for value in read), graph.written
    paddings = {
        node.result: node
        for node in graph.nodes
        if node.op in _VIEWS and not node.kwargs and node.args[0].storage not in written
        if len(node.operands) == 1  # The others are sizes that depend on values.
    }
    # For the values that may hold -0.0, a slice outside which they do not.
    bounds = dict(paddings)
    sums: dict[Value, _Sum] = {}
    for node in filter(_is_plain_addition, graph.nodes):
        result = node.result
        own = [v for v in node.operands if v.layout == result.layout and readers[v.storage] == 1]
        added = [paddings[term] for term in own if term in paddings]
        slices = [bounds[term] for term in own if term in bounds]
        earlier = next((term for term in own if term in sums), None)
        if earlier is not None:
            sums[result] = sums.pop(earlier) if added else {}
            sums[result][node] = added
        elif len(slices) == 2 and _are_apart(*slices):
            sums[result] = {node: added if len(added) == 2 else []}
        elif slices:
            # The older one, which a moving window leaves behind.
            bounds[result] = next((one for one in slices if one not in added), slices[0])
    return {result: additions for result, additions in sums.items() if any(additions.values())}


def _is_plain_addition(node: Node) -> bool:
    if node.op is not aten.add.Tensor or node.kwargs:
        return False
    result = node.result
    is_alike = [term.dtype for term in node.operands] == [result.dtype] * 2
    return is_alike and result.dtype.is_floating_point and result.is_row_major and result.span > 0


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
