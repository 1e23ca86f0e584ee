"""Has a backward graph start from values that a forward graph has computed for the same inputs.

`cutting` does that ahead of time, for residuals that XLA holds. This does it for two graphs that
were recorded and vectorised apart, and whose values may have any size.
"""

import collections
import dataclasses

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value
from jaxtorch_prim.ir.pruning import needed, pruned
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes.comparing import Recipes


@graph_pass
def resumed(graph: Graph, forward: Graph) -> tuple[Graph, list[Value]]:
    """Returns the graph less the work that `forward` does too, and the values that it takes over.

    Those are `forward`'s, and they are the graph's last inputs.
    """
    recipes = Recipes()
    theirs, own = recipes.numbered(forward), recipes.numbered(graph)
    done = set(theirs.nodes.values())
    sources = {number: value for value, number in theirs.values.items()}
    their_writes, own_writes = _writes(forward, theirs.nodes), _writes(graph, own.nodes)
    # The storages whose values it computes again. It starts with those in XLA's memory.
    repeated = _borrowed(graph)
    while True:
        rest = [
            node
            for node in graph.nodes
            if own.nodes[node] not in done
            or not repeated.isdisjoint([*node.writes, *(value.storage for value in node.results)])
        ]
        rest = needed(rest, graph.outputs)
        made = {*graph.inputs, *graph.constants, *(v for node in rest for v in node.results)}
        read = [*(value for node in rest for value in node.operands), *graph.outputs]
        taken = [value for value in dict.fromkeys(read) if value not in made]
        # It would get them as the forward graph has left them.
        outdated = _read_before_a_write(graph, rest) | {
            value.storage
            for value in taken
            if own_writes[value.storage] != their_writes[sources[own.values[value]].storage]
        }
        if outdated <= repeated:
            break
        repeated |= outdated
    shorter = dataclasses.replace(graph, inputs=[*graph.inputs, *taken], nodes=rest)
    return pruned(shorter, graph.outputs), [sources[own.values[value]] for value in taken]


def _writes(graph: Graph, numbers: dict[Node, int]) -> dict[object, list[int]]:
    writes = collections.defaultdict(list)
    for node in graph.nodes:
        for storage in node.writes:
            writes[storage].append(numbers[node])
    return writes


def _read_before_a_write(graph: Graph, rest: list[Node]) -> set[object]:
    """Returns the storages that those nodes use, and that are written to then or later."""
    remaining, used, found = set(rest), set[object](), set[object]()
    for node in graph.nodes:
        if node in remaining:
            used.update(value.storage for value in node.operands)
        found.update(used.intersection(node.writes))
    return found


def _borrowed(graph: Graph) -> set[object]:
    """Returns the storages that may be an input's, since some kernels hand an operand back."""
    borrowed = {value.storage for value in (*graph.inputs, *graph.constants)}
    for node in graph.nodes:
        if borrowed.isdisjoint(value.storage for value in node.operands):
            continue
        is_new = node.op in table.RETURNS_OWN_MEMORY or torch.Tag.pointwise in getattr(
            node.op, "tags", ()
        )
        # A result of another size is no operand.
        sizes = {value.shape for value in node.operands}
        suspects = (v for v in node.results if v.shape in sizes and not isinstance(v, Number))
        borrowed.update(() if is_new else (value.storage for value in suspects))
    return borrowed
