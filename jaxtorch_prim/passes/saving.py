"""Which of the tensors that autograd saved are worth passing to the backward call."""

from collections.abc import Sequence

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.passes.counters import counters

_MOST_CHEAP_STEPS = 3


def worth_saving(graph: Graph, results: Sequence[Value], saved: Sequence[Value]) -> list[Value]:
    """The allocations that the saved values are views of, in the graph's order."""
    # Not what was computed on the way to nowhere, only to be saved.
    useful = {value.storage for value in pruned(graph, results).values()}
    # Before an operator overwrites what its derivative needs, autograd takes a copy.
    overwritten = useful & graph.written
    useful.update(
        node.result.storage
        for node in graph.nodes
        if node.name == "clone" and node.operands[0].storage in overwritten
    )
    # The backward graph has the same checks, and would compute all that they depend on.
    checks = {node for node in graph.nodes if node.is_check} - {c.check for c in counters(graph)}
    checked = [value for node in checks for value in node.operands]
    near = _near_inputs(graph)
    wanted = useful.intersection(v.storage for v in (*saved, *checked)) - near
    # XLA hands every residual back on the call's own device.
    device_types = {value.device.type for value in graph.inputs}
    bases = [
        base
        for node in graph.nodes
        for base in _known_results(node)
        if base.storage in wanted and base.is_dense and base.device.type in device_types
        # A fake kernel gives an empty tensor for a workspace whose size it cannot tell.
        if base.span or not node.is_foreign
    ]
    at_hand, written = near.union(base.storage for base in bases), graph.written
    returned = {value.storage for value in results}
    repeated = {
        value
        for node in graph.nodes
        if node.op in table.NORMS_BY_ROW
        if all(value.storage in at_hand for value in node.operands)
        if written.isdisjoint(value.storage for value in (*node.operands, *node.results))
        if node.results[0].storage in wanted - returned
        for value in node.results
    }
    return [base for base in bases if base not in repeated]


def _known_results(node: Node) -> list[Value]:
    """Returns the allocations that the real kernel makes just as the trace has them."""
    if node.has_wider_statistics:
        return []
    if node.overload in table.GPU_ATTENTION and not isinstance(node.op, Draw):
        return node.allocations[:2]  # Without dropout, its seeds are never read.
    # A custom operator's fake kernel is its author's promise, as it is to torch.compile.
    is_known = isinstance(node.result, Value) or node.is_foreign
    return node.allocations if is_known or node.overload in table.RESULTS_OF_KNOWN_SIZE else []


def _near_inputs(graph: Graph) -> set[object]:
    """Returns the storages that are as cheap to compute again as to save.

    A `scan` would otherwise save a masked weight at each step.
    """
    steps = {value.storage: 0 for value in (*graph.inputs, *graph.constants)}
    written = graph.written
    for node in graph.nodes:
        sources = {value.storage for value in node.operands}
        if node.op in table.CHEAP and sources <= steps.keys():
            count = 1 + sum(map(steps.__getitem__, sources))
            if count <= _MOST_CHEAP_STEPS and node.result.storage not in written:
                steps[node.result.storage] = count
    return set(steps)
