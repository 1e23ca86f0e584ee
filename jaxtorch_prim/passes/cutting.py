"""Cuts a joint graph in two, at the residuals.

The forward graph returns them as further outputs. The backward graph takes them as further inputs,
and computes again whatever it needs and is not given.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import resized_storages, returned_operand
from jaxtorch_prim.ir.pruning import needed, pruned
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes.attention_seeds import with_seeds_from_one_token
from jaxtorch_prim.passes.saving import worth_saving

aten = torch.ops.aten


class Residual(NamedTuple):
    """The final contents of one storage."""

    # The value that allocated it, and its view with the axes in memory order, which is passed.
    base: Value
    passed: Value


@graph_pass
def with_residuals(graph: Graph, result_count: int) -> tuple[Graph, list[Residual]]:
    """Replaces the outputs past `result_count` by the whole tensors that they are views of."""
    results, saved = graph.outputs[:result_count], graph.outputs[result_count:]
    owners = collections.Counter(base.storage for node in graph.nodes for base in node.allocations)
    resized = {storage for node in graph.nodes for storage in resized_storages(node)}
    nodes, residuals = list(graph.nodes), []
    for base in worth_saving(graph, results, saved):
        if owners[base.storage] == 1 and base.storage not in resized:
            order = list(base.memory_order)
            residuals.append(Residual(base, base.permuted(order)))
            nodes.append(Node(aten.permute.default, (base, order), {}, residuals[-1].passed))
    outputs = [*results, *(residual.passed for residual in residuals)]
    return pruned(dataclasses.replace(graph, nodes=nodes), outputs), residuals


@graph_pass
def using_residuals(
    graph: Graph, position: int, residuals: Sequence[Residual], counterparts: Mapping[Value, Value]
) -> Graph:
    """Returns the graph with the residuals as further inputs at `position`, less what they spare.

    A residual is read only if `counterparts` has this graph's Value for its base.
    """
    inputs = [residual.passed.in_storage(object()) for residual in residuals]
    found = {counterparts[r.base]: i for i, r in enumerate(residuals) if r.base in counterparts}
    all_inputs = [*graph.inputs[:position], *inputs, *graph.inputs[position:]]
    graph = dataclasses.replace(graph, inputs=all_inputs)
    while True:
        shortened, misread = _substituted(graph, {base: inputs[i] for base, i in found.items()})
        if not misread:
            return with_seeds_from_one_token(pruned(shortened, shortened.outputs))
        found = {base: i for base, i in found.items() if base.storage not in misread}


def _substituted(graph: Graph, given: dict[Value, Value]) -> tuple[Graph, set[object]]:
    """Returns the graph with these values replaced by residuals, and the storages to leave alone.

    Those are the ones that some node reads before their last write.
    """
    storages = {base.storage: passed.storage for base, passed in given.items()}
    last_write = {s: i for i, node in enumerate(graph.nodes) for s in node.writes if s in storages}
    last_write_of_all = max(last_write.values(), default=-1)
    renamed: dict[Value, Value] = {}
    nodes, early_reads = [], {}
    for position, node in enumerate(graph.nodes):
        only_updates = len(node.results) == 1 and node.writes == {node.results[0].storage}
        if only_updates and node.writes <= storages.keys():
            # The residual already holds what this wrote.
            renamed[node.results[0]] = renamed[returned_operand(node, node.results[0])]
            continue
        if node.is_check and position < last_write_of_all:
            continue
        for value in node.results:
            if value.storage in storages:
                renamed[value] = value.in_storage(storages[value.storage])
        bases = [value for value in node.results if value in given]
        if len(bases) < len(node.results) or node.writes or node.is_check:
            replay = node
            if bases:
                result = map_leaves(lambda v: None if v in given else v, node.result, Value)
                replay = dataclasses.replace(node, result=result)
            nodes.append(replay.renamed(renamed))
            is_view = not node.writes and not node.allocations and not node.is_check
            if position <= last_write_of_all and not is_view:
                stale = (
                    v.storage for v in node.operands if last_write.get(v.storage, -1) >= position
                )
                early_reads[nodes[-1]] = set(stale)
        for base in bases:
            order = base.memory_order
            inverse = sorted(range(len(order)), key=order.__getitem__)
            nodes.append(Node(aten.permute.default, (given[base], inverse), {}, renamed[base]))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    nodes = needed(nodes, outputs)
    misread = {storage for node in nodes for storage in early_reads.get(node, ())}
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs), misread
