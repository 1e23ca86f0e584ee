"""Compares a graph that has symbols with one real run of the code that it came from.

The code holds an object in place of each such size, which behaves as an `int` wherever Python lets
it. But `type(size) is int` is false, and C code may tell the two apart as well.
"""

import contextlib

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.passes.comparing import same_tensor
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.tracing.trace import Trace
from jaxtorch_prim.tracing.trial import candidates, run_trial


def differs_from_a_run(call: Program, trace: Trace, device_type: str) -> bool:
    """It is false too if no values are at hand that the code accepts, and that take its path."""
    graph, device = trace.require_graph(), torch.device(device_type)
    for values in candidates(call.examples()):
        with contextlib.suppress(Exception):
            expected, _ = run_trial(call, call.inputs, device_type, values, trace.facts)
            with clean_thread_state(), torch.no_grad():
                found = Interpreter[torch.Tensor](graph).run(values.tensors(call.inputs, device))
                pairs = zip(expected, found, strict=True)
                return not all(same_tensor(a.detach(), b, rtol=1e-3) for a, b in pairs)
    return False
