"""Carries values from a forward graph to a backward graph that was traced apart from it.

A value is known by a digest of how it was computed. Two graphs that agree on a digest agree on
the value, and a value whose digest is not found is just computed again.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value, contents_digest, is_literal
from jaxtorch_prim.programs.graphs.pruning import needed, pruned
from jaxtorch_prim.programs.graphs.saving import worth_saving
from jaxtorch_prim.programs.graphs.writes import resized_storages, returned_operand
from jaxtorch_prim.programs.operators import map_leaves

aten = torch.ops.aten


class Residual(NamedTuple):
    """The final contents of one storage, passed with its axes in memory order."""

    digest: bytes
    passed: Value


def with_residuals(graph: Graph, result_count: int) -> tuple[Graph, list[Residual]]:
    """Replaces the outputs past `result_count` by the whole tensors that they are views of."""
    results, saved = graph.outputs[:result_count], graph.outputs[result_count:]
    digests = _final_digests(graph)
    nodes, residuals = list(graph.nodes), {}
    for base in worth_saving(graph, results, saved):
        if base in digests:
            order = list(base.memory_order)
            passed = _permuted(base, order)
            nodes.append(Node(aten.permute.default, (base, order), {}, passed))
            residuals[digests[base]] = Residual(digests[base], passed)
    outputs = [*results, *(residual.passed for residual in residuals.values())]
    return pruned(dataclasses.replace(graph, nodes=nodes), outputs), list(residuals.values())


def using_residuals(
    graph: Graph, position: int, residuals: Sequence[Residual], usable: bool
) -> Graph:
    """The graph with the residuals as further inputs at `position`, and what they spare gone."""
    inputs = [dataclasses.replace(residual.passed, storage=object()) for residual in residuals]
    given = {r.digest: i for i, r in enumerate(residuals) if usable}
    found = {
        base: given[digest]
        for base, digest in _final_digests(graph).items()
        if digest in given and _fits(base, residuals[given[digest]].passed)
    }
    while True:
        shortened, misread = _substituted(graph, {base: inputs[i] for base, i in found.items()})
        if not misread:
            all_inputs = [*graph.inputs[:position], *inputs, *graph.inputs[position:]]
            return dataclasses.replace(shortened, inputs=all_inputs)
        found = {base: i for base, i in found.items() if base.storage not in misread}


def _substituted(graph: Graph, given: dict[Value, Value]) -> tuple[Graph, set[object]]:
    """Also returns the storages that cannot be given: a node needs them as they were earlier."""
    storages = {base.storage: passed.storage for base, passed in given.items()}
    last_write = {s: i for i, node in enumerate(graph.nodes) for s in node.writes if s in storages}
    renamed: dict[Value, Value] = {}

    def rename(value: Value) -> Value:
        if value.storage in storages and value not in renamed:
            renamed[value] = dataclasses.replace(value, storage=storages[value.storage])
        return renamed.get(value, value)

    nodes, early_reads = [], {}
    for position, node in enumerate(graph.nodes):
        args, kwargs = map_leaves(rename, (node.args, node.kwargs), Value)
        only_updates = len(node.results) == 1 and node.writes == {node.results[0].storage}
        if only_updates and node.writes <= storages.keys():
            # The residual already holds what this wrote.
            renamed[node.results[0]] = rename(returned_operand(node, node.results[0]))
            continue
        if node.is_check and position < max(last_write.values(), default=-1):
            continue
        result = map_leaves(lambda v: None if v in given else rename(v), node.result, Value)
        replay = Node(node.op, args, kwargs, result, node.writes)
        is_view = not node.writes and not node.allocations and not node.is_check
        if not is_view:
            stale = {v.storage for v in node.operands if last_write.get(v.storage, -1) >= position}
            early_reads[replay] = stale
        if replay.results or replay.writes or node.is_check:
            nodes.append(replay)
        for base in node.results:
            if base in given:
                order = list(base.memory_order)
                inverse = sorted(range(len(order)), key=order.__getitem__)
                nodes.append(Node(aten.permute.default, (given[base], inverse), {}, rename(base)))
    outputs = [*map(rename, graph.outputs)]
    misread = {s for node in needed(nodes, outputs) for s in early_reads.get(node, ())}
    return pruned(dataclasses.replace(graph, nodes=nodes), outputs), misread


def _final_digests(graph: Graph) -> dict[Value, bytes]:
    """For each newly allocated value, a digest of what it holds once the last write is done."""
    views: dict[Value, bytes] = {value: _digest("input", i) for i, value in enumerate(graph.inputs)}
    views |= {value: constant_digest(tensor) for value, tensor in graph.constants.items()}
    contents: dict[object, bytes] = {}
    bases = []
    for node in graph.nodes:
        arguments = map_leaves(
            lambda v: (views[v], contents.get(v.storage)), (node.args, node.kwargs), Value
        )
        call = _digest(node.op, arguments)
        views.update((value, _digest(call, place)) for place, value in _placed(node.result))
        for number, value in enumerate(node.operands):
            if value.storage in node.writes:
                contents[value.storage] = _digest(call, number)
        bases += node.allocations
    owners = collections.Counter(base.storage for base in bases)
    resized = {storage for node in graph.nodes for storage in resized_storages(node)}
    return {
        base: _digest(views[base], contents.get(base.storage))
        for base in bases
        if owners[base.storage] == 1 and base.storage not in resized
    }


def _placed(result: Any, place: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Value]]:
    if isinstance(result, Value):
        yield place, result
    elif isinstance(result, (list, tuple)):
        for number, item in enumerate(result):
            yield from _placed(item, (*place, number))


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def constant_digest(tensor: torch.Tensor) -> bytes:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    flags = tensor.is_conj(), tensor.is_neg()
    identity = contents_digest(tensor) if is_literal(tensor) else storage_id(tensor)
    return _digest(identity, layout, flags)


def _permuted(value: Value, order: Sequence[int]) -> Value:
    shape, strides = (tuple(axes[i] for i in order) for axes in (value.shape, value.strides))
    return dataclasses.replace(value, shape=shape, strides=strides)


def _fits(base: Value, passed: Value) -> bool:
    found = _permuted(base, base.memory_order)
    return (found.shape, found.strides, found.dtype) == (passed.shape, passed.strides, passed.dtype)
