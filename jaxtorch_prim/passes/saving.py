"""Which of the tensors that autograd saved are worth passing to the backward call."""

from collections.abc import Sequence

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.pruning import pruned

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
    checked = [value for node in graph.nodes if node.is_check for value in node.operands]
    wanted = useful.intersection(v.storage for v in (*saved, *checked)) - _near_inputs(graph)
    # XLA hands every residual back on the call's own device.
    device_types = {value.device.type for value in graph.inputs}
    return [
        base
        for node in graph.nodes
        if _has_known_results(node)
        for base in node.allocations
        if base.storage in wanted and base.is_dense and base.device.type in device_types
        # A fake kernel gives an empty tensor for a workspace whose size it cannot tell.
        if base.span or not node.is_foreign
    ]


def _has_known_results(node: Node) -> bool:
    # A custom operator's fake kernel is its author's promise, as it is to torch.compile.
    return (
        isinstance(node.result, Value)
        or node.is_foreign
        or node.overload in table.RESULTS_OF_KNOWN_SIZE
    )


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
