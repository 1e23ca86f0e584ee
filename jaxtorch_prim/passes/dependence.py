"""Which parts of a graph depend on some of its inputs, and so differ between a batch's rows."""

import dataclasses
from collections.abc import Iterable

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Number, Value


def dependent_storages(graph: Graph, inputs: Iterable[int]) -> set[object]:
    """The storages whose contents depend, at some time, on these inputs."""
    dependent = {graph.inputs[i].storage for i in inputs}
    count = -1
    # A late write makes a storage dependent for the nodes that read it earlier, too.
    while count != len(dependent):
        count = len(dependent)
        for node in graph.nodes:
            reads = any(value.storage in dependent for value in node.operands)
            if reads and node.op not in table.SHAPE_ONLY:
                dependent.update(node.writes, (value.storage for value in node.results))
    return dependent


def dependent_symbols(graph: Graph, dependent: set[object]) -> set[str]:
    """Returns those that a node finds from dependent operands."""
    is_dependent: dict[str, bool] = {}
    for node in graph.nodes if graph.is_varying else ():
        for name in (name for value in node.results for name in value.symbols):
            is_dependent.setdefault(name, any(v.storage in dependent for v in node.operands))
    return {name for name, flag in is_dependent.items() if flag}


def with_sized_views_apart(graph: Graph) -> Graph:
    """Gives `shared.expand(n)` a storage of its own, since it has rows where `shared` has none."""
    written, nodes = graph.written, []
    names: dict[Value, Value] = {}
    for original in graph.nodes:
        node = original.renamed(names)
        for value in set(original.results).difference(original.allocations):
            source = names.get(original.operands[0], original.operands[0])
            is_sized = any(isinstance(operand, Number) for operand in node.operands)
            if value.storage not in written and (is_sized or source.storage is not value.storage):
                names[value] = value.in_storage(object() if is_sized else source.storage)
        nodes.append(node.renamed(names))
    outputs = [names.get(value, value) for value in graph.outputs]
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs)
