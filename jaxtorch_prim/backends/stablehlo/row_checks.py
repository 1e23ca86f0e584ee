"""Tells which rows of a `vmap` fail a check, so that only those are spoilt.

A vectorised operator checks its whole batch at once. So before the graph for one row is vectorised,
it gets one more output, which says whether that row passes. Like any output, that gains an axis for
each `vmap`.
"""

import dataclasses
from collections.abc import Callable, Hashable

import jax.numpy as jnp
import torch

from jaxtorch_prim._compat.torch_operators import IS_ALL_TRUE
from jaxtorch_prim.backends.stablehlo import nodes
from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import Vmap

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Passes(Function):
    """Takes a node's operands, and returns whether the node's checks hold for them."""

    node: Node = dataclasses.field(kw_only=True, compare=False)
    signature: Hashable = dataclasses.field(kw_only=True)

    def __str__(self) -> str:
        return f"passes[{self.node.op}]"


def _only_translated(*_: object) -> None:
    raise AssertionError("Only the translator can run this node.")


def flagged_graph(program: Vmap, may_fail: Callable[[Node], bool]) -> Graph:
    """Returns the program's graph with a last output, which is true for each row that passes."""
    maps, device_type = program.levels(), program.origin.device_type
    graph = maps[-1].parent.trace().require_graph()
    graph = program.origin.options.backend.with_fixed_sizes(graph, device_type)
    graph = _with_flag(graph, may_fail, device_type)
    for level in reversed(maps):
        graph = level.vectorise(graph, device_type)
    return graph


@graph_pass
def _with_flag(graph: Graph, may_fail: Callable[[Node], bool], device_type: str) -> Graph:
    device = torch.device(device_type)
    flag = Value((), (), 0, torch.bool, device, object())
    flagged = [Node(aten.ones.default, ([],), {"dtype": torch.bool, "device": device}, flag)]
    for node in graph.nodes:
        if node.op is IS_ALL_TRUE:
            # Its batching rule would give every row the answer for the whole batch.
            node = dataclasses.replace(node, op=aten.all.default)
        elif may_fail(node):
            own, both = flag.row_major(), flag.row_major()
            passes = Passes(_only_translated, node=node, signature=nodes.signature(node))
            flagged.append(Node(passes, tuple(node.operands), {}, own))
            flagged.append(Node(aten.logical_and.default, (flag, own), {}, both))
            flag = both
        if node.op is aten.embedding_dense_backward.default:
            # Its batching rule joins the tables, so a bad index would reach another row's.
            cotangent, indices, count, *rest = node.args
            clamped = indices.row_major()
            flagged.append(Node(aten.clamp.default, (indices, 0, count - 1), {}, clamped))
            node = dataclasses.replace(node, args=(cotangent, clamped, count, *rest))
        flagged.append(node)
    return dataclasses.replace(graph, nodes=flagged, outputs=[*graph.outputs, flag])


def for_output(program: Program, position: int, rows: Array) -> Array:
    """Returns which elements of an output are sound, given which rows pass. It broadcasts."""
    levels = program.levels() if isinstance(program, Vmap) else []
    for axis, level in reversed([*enumerate(levels)]):
        if position in level.summed:
            rows = rows.all(axis)
        elif position in level.common:
            # It is a residual, which the rows that pass still need.
            rows = rows.any(axis) | (level.size == 0)
    return jnp.expand_dims(rows, range(rows.ndim, len(program.outputs[position].shape)))
