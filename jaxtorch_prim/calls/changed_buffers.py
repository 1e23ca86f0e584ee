"""Which of the buffers that a call was given it may have changed."""

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.origin import Options

_KEPT: weakref.WeakKeyDictionary[Call, set[int]] = weakref.WeakKeyDictionary()


def changed_buffers(
    program: Call | None, options: Options, params: Any, before: Any, after: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns those of `after`, the call's new state, that may differ from `before`."""
    if not after:
        return {}
    if program is None:  # A direct call has no graph to tell by, but it has the values.
        with jax.transfer_guard("allow"):
            return {name: x for name, x in after.items() if not np.array_equal(x, before[name])}
    if program not in _KEPT:
        # Python that runs on every call may do what no trace shows.
        is_graph = options.backend.runs_graphs and not program.trace().may_fall_back
        graph = program.trace().graph if is_graph else None
        _KEPT[program] = _kept(graph, len(params), len(after)) if graph else set()
    return {name: after[name] for i, name in enumerate(after) if i not in _KEPT[program]}


def _kept(graph: Graph, start: int, count: int) -> set[int]:
    """Which of the last `count` outputs are mere copies of the inputs from `start` on."""
    written = graph.written
    origins = {value: value for value in graph.inputs}
    for node in graph.nodes:
        if (
            node.op in table.COPIES
            and node.args[0] in origins
            and node.result.storage not in written
        ):
            # Integers are widened on the way in and narrowed again. Other casts can round.
            before, after = node.args[0].dtype, node.result.dtype
            if before == after or {before, after} == {torch.int32, torch.int64}:
                origins[node.result] = origins[node.args[0]]
    outputs = graph.outputs[-count:]
    return {i for i, value in enumerate(outputs) if origins.get(value) is graph.inputs[start + i]}
