"""Which of the buffers that a call returns carry no derivative.

It matters in a loop: a tangent on running statistics comes back in the next step, and PyTorch
refuses it.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.derivatives import Vjp
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.program import Indices, Program, Tensors
from jaxtorch_prim.programs.pullback import tracked


class Buffer(NamedTuple):
    name: str
    # Its positions in the call.
    input: int
    output: int


def without_derivative(call: Program, wrt: Indices, buffers: Sequence[Buffer]) -> list[Buffer]:
    unconnected: list[Buffer] = []

    def run(guard: Guard, tensors: Tensors) -> Tensors:
        results = call(guard, tracked(guard, tensors, wrt))
        unconnected[:] = [buffer for buffer in buffers if not results[buffer.output].requires_grad]
        return []

    try:
        tracing.record(call.source, call.source.device_type, call.inputs, run)
        return unconnected
    except TracingError:
        tracing.try_out(call.source, call.inputs, run)
    # Another branch may connect them. So each keeps its derivative, unless it cannot take one.
    kinds = collections.defaultdict(list)
    for buffer in unconnected:
        kinds[buffer.name.rpartition(".")[2]].append(buffer)
    return [
        buffer
        for kind, group in kinds.items()
        # Batch norm refuses one even if the trial never reaches it.
        if kind in ("running_mean", "running_var") or not _takes_gradients(call, group)
        for buffer in group
    ]


def _takes_gradients(call: Program, buffers: Sequence[Buffer]) -> bool:
    outputs = tuple(i for i, spec in enumerate(call.outputs) if spec.is_inexact)
    vjp = call.derive(Vjp, tuple(buffer.input for buffer in buffers), outputs)
    try:
        tracing.try_out(call.source, vjp.inputs, vjp)
    except Exception:  # As where it goes to NumPy, or weighs a loss.
        return False
    return True
