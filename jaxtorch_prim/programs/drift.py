"""Notices that the code has become another function since its call was traced.

A derivative runs the Python again. If a global or a helper object has changed meanwhile, it would
be the derivative of something other than what the value's graph computes.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.errors import StaleTraceError
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.graphs.caching import constant_digest
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value, paired
from jaxtorch_prim.programs.graphs.pruning import needed
from jaxtorch_prim.programs.graphs.vectorise import dependent_storages
from jaxtorch_prim.programs.operators import map_leaves
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.spec import Spec


def check_unchanged(call: Program, device_type: str) -> None:
    if call.source.watch.change():
        return  # That has an error of its own.
    then = call.graph(device_type)
    now = tracing.record(call.source, device_type, call.inputs, call)
    if _text(then) != _text(now) and not _same_function(then, now):
        raise StaleTraceError(
            f"'{call.label}' computes something else now than when it was first traced, so its "
            "derivative would not belong to its value. It reads Python state that has changed: a "
            "global, a closure, a helper object, a random generator or one of torch's settings. "
            "Pass that as an argument, or call make_primitive again."
        )


def _text(graph: Graph) -> tuple[str, list[bytes]]:
    return str(graph), [*map(constant_digest, graph.constants.values())]


def _same_function(then: Graph, now: Graph) -> bool:
    """Whether they do the same to their inputs, with constants that are equal.

    How they come by the constants may differ: the first trace fills caches that the second reads.
    """
    (steps, fixed), (new_steps, new_fixed) = _split(then), _split(now)
    if steps != new_steps:
        return False
    with clean_thread_state(), torch.no_grad():
        return all(map(_same_tensor, _evaluate(then, fixed), _evaluate(now, new_fixed)))


def _split(graph: Graph) -> tuple[list[str], list[Value]]:
    """The steps from the inputs to the results with a derivative, and the constants they read."""
    varying = dependent_storages(graph, range(len(graph.inputs)))
    results = [v if v.storage in varying and Spec.of(v).is_inexact else None for v in graph.outputs]
    names = {value: f"v{i}" for i, value in enumerate(graph.inputs)}
    steps, fixed = [], []

    def name(value: Value) -> str:
        if value.storage in varying:
            return names.setdefault(value, f"v{len(names)}")
        fixed.append(value)
        return str(Spec.of(value))

    for node in _leading_to(graph, [value for value in results if value]):
        if not varying.isdisjoint([*node.writes, *(value.storage for value in node.results)]):
            call = map_leaves(name, (node.args, node.kwargs, node.result), Value)
            steps.append(f"{node.op}{call}")
    return [*steps, repr(map_leaves(name, results, Value))], fixed


def _leading_to(graph: Graph, values: Sequence[Value]) -> list[Node]:
    return needed([node for node in graph.nodes if not node.is_check], values)


def _evaluate(graph: Graph, values: Sequence[Value]) -> list[torch.Tensor]:
    """These values, which depend on no input."""
    varying = dependent_storages(graph, range(len(graph.inputs)))
    nodes = [node for node in graph.nodes if varying.isdisjoint(v.storage for v in node.results)]
    nodes = _leading_to(dataclasses.replace(graph, nodes=nodes), values)
    reads = collections.Counter([*values, *(value for node in nodes for value in node.operands)])
    known: dict[Value, Any] = dict(graph.constants)

    def read(value: Value) -> torch.Tensor:
        if value not in known:  # Only its shape is read.
            return torch.empty(value.shape, dtype=value.dtype, device=value.device)
        reads[value] -= 1
        return known[value] if reads[value] else known.pop(value)

    for node in nodes:
        args, kwargs = map_leaves(read, (node.args, node.kwargs), Value)
        known.update(paired(node.result, node.op(*args, **kwargs)))
    return [known[value] for value in values]


def _same_tensor(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As nearly as two runs of a kernel that adds in any order."""
    if constant_digest(a) == constant_digest(b):
        return True
    if not Spec.of(a).is_inexact:
        return torch.equal(a, b.to(a.device))
    rtol = max(1e-5, torch.finfo(a.dtype).eps)
    a, b = (t.to(a.device, torch.complex128 if t.is_complex() else torch.float64) for t in (a, b))
    typical = a.abs().nan_to_num(0, 0, 0).median().nan_to_num(0).item()
    return torch.allclose(a, b, rtol, rtol * min(typical, 1), equal_nan=True)
