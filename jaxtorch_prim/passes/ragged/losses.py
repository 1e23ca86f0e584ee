"""Spells a loss over a selection as its terms and their sum, each of which has a rule."""

import dataclasses
import math

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value
from jaxtorch_prim.ir.kinds import Measure
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.passes.ragged.table import argument

aten = torch.ops.aten

# Torch's codes for a loss's reduction.
NO_REDUCTION, MEAN = 0, 1


def with_plain_losses(graph: Graph) -> Graph:
    """The result is fit only to be vectorised or padded, which computes each `Number` anew."""
    nodes = [new for node in graph.nodes for new in _spelt_out(node)]
    return dataclasses.replace(graph, nodes=nodes)


def _spelt_out(node: Node) -> list[Node]:
    terms = next((value for value in node.operands if value.is_varying), None)
    if node.op not in table.POINTWISE_LOSSES or terms is None:
        return [node]
    reduction = argument(node, "reduction")
    if reduction == NO_REDUCTION:
        return [node]
    names = list(operator(node.op).positions)
    args = [argument(node, name) for name in names]
    args[names.index("reduction")] = NO_REDUCTION
    unreduced = dataclasses.replace(node, args=tuple(args), kwargs={})
    if not node.name.endswith("_backward"):
        each = dataclasses.replace(terms, dtype=node.result.dtype).row_major()
        reduce = aten.mean.default if reduction == MEAN else aten.sum.default
        return [dataclasses.replace(unreduced, result=each), Node(reduce, (each,), {}, node.result)]
    if reduction != MEAN:
        return [unreduced]
    count = Number.of(math.prod(terms.shape))  # type: ignore[arg-type]
    share: Value = args[0].row_major()
    return [
        Node(Measure(0), (terms,), {}, count),
        Node(aten.div.Tensor, (args[0], count), {}, share),
        dataclasses.replace(unreduced, args=(share, *args[1:])),
    ]
