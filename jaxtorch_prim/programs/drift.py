"""Notices that the code has become another function since its call was traced.

A derivative runs the Python again. If a global or a helper object has changed meanwhile, it would
be the derivative of something other than what the value's graph computes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_internals import clean_thread_state
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.errors import Refusal
from jaxtorch_prim.programs.graphs.caching import constant_digest
from jaxtorch_prim.programs.graphs.graph import Graph, Value, paired
from jaxtorch_prim.programs.operators import map_leaves
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.spec import Spec


def check_unchanged(call: Program, device_type: str) -> None:
    if call.source.watch.changed():
        return  # That has an error of its own.
    then = call.graph(device_type)
    now = tracing.record(call.source, device_type, call.inputs, call)
    # Graphs also differ where the first trace filled a cache that the second one reads.
    if _text(then) != _text(now) and _give_other_values(then, now):
        raise Refusal(
            f"'{call.label}' computes something else now than when it was first traced, so its "
            "derivative would not belong to its value. It reads Python state that has changed: a "
            "global, a closure, a helper object or a random generator. Pass that as an argument, "
            "or call make_primitive again."
        )


def _text(graph: Graph) -> tuple[str, list[bytes]]:
    return str(graph), [*map(constant_digest, graph.constants.values())]


def _give_other_values(then: Graph, now: Graph) -> bool:
    with clean_thread_state(), torch.no_grad():
        inputs = [tracing.fractions(Spec.of(v)).to(v.device, v.dtype) for v in then.inputs]
        try:
            before, after = _evaluate(then, inputs), _evaluate(now, inputs)
        except Exception:  # The made-up values do not suit it, so they show nothing.
            return False
        return any(map(_differ, before, after))


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By more than two runs of a kernel that adds in any order."""
    a, b = (tensor.to(torch.complex128).nan_to_num(0, 0, 0) for tensor in (a, b))
    return bool(torch.linalg.norm(a - b) > 1e-5 * torch.linalg.norm(a))


def _evaluate(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    known: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True)) | graph.constants
    for node in graph.nodes:
        if not node.is_check:
            args, kwargs = map_leaves(known.__getitem__, (node.args, node.kwargs), Value)
            known.update(paired(node.result, node.op(*args, **kwargs)))
    return [known[value] for value in graph.outputs]
