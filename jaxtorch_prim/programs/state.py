"""Which of the buffers that a call returns carry no derivative.

It matters in a loop: a tangent on running statistics comes back in the next step, and PyTorch
refuses it.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.errors import DerivativeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.programs.derivatives import Vjp
from jaxtorch_prim.programs.joint import JointTrace
from jaxtorch_prim.programs.program import Indices, Program
from jaxtorch_prim.tracing.trial import try_out


class Buffer(NamedTuple):
    name: str
    # Its positions in the call.
    input: int
    output: int


def without_derivative(
    call: Program, joint: JointTrace, buffers: Sequence[Buffer], note: str
) -> list[Buffer]:
    """Returns the buffers whose new values autograd does not connect to the joint trace's `wrt`.

    `note` is for `try_out`.
    """
    if joint.forward.graph and not joint.forward.may_fall_back:
        return [buffer for buffer in buffers if not joint.is_connected[buffer.output]]
    unconnected: list[Buffer] = []

    def run(guard: OperatorGuard, tensors: Tensors) -> Tensors:
        results = call(guard, tracked(guard, tensors, joint.wrt))
        unconnected[:] = [buffer for buffer in buffers if not results[buffer.output].requires_grad]
        return []

    try_out(run, call.inputs, call.origin.device_type, joint.forward, note, call.examples())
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


def check_still_constant(
    guard: OperatorGuard,
    constant: Mapping[Indices, Sequence[Buffer]],
    inputs: Tensors,
    outputs: Tensors,
) -> None:
    """Raises if this run's branch connects a buffer that JAX was told has no derivative.

    `constant` has those buffers, by the inputs that are differentiated.
    """
    wrt = tuple(i for i, tensor in enumerate(inputs) if tensor.requires_grad)
    for buffer in constant.get(wrt, ()):
        if outputs[buffer.output].requires_grad:
            raise guard.stop(
                DerivativeError(
                    f"On this branch, the new value of the buffer '{buffer.name}' has a gradient. "
                    "It had none when the call was traced, so JAX would lose it. Detach that "
                    "value, or replace the branch with torch.where."
                )
            )


def _takes_gradients(call: Program, buffers: Sequence[Buffer]) -> bool:
    outputs = tuple(i for i, spec in enumerate(call.outputs) if spec.is_inexact)
    vjp = call.derive(Vjp, tuple(buffer.input for buffer in buffers), outputs)
    try:
        try_out(vjp, vjp.inputs, call.origin.device_type, call.trace(), "", call.examples())
    except Exception:  # As where it goes to NumPy, or weighs a loss.
        return False
    return True
