"""Publishes a program under a key, which is all that the custom call carries."""

import collections
import functools
import hashlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable

import torch

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.graph import is_literal
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.kernels.copy import copy_into
from jaxtorch_prim.programs.program import Program, pick
from jaxtorch_prim.runtime import cuda, cuda_graphs, handler, profiling
from jaxtorch_prim.runtime.plan import Plan

_keys: weakref.WeakKeyDictionary[Program, dict[str, str]] = weakref.WeakKeyDictionary()
_uses: collections.Counter[str] = collections.Counter()
_keys_lock = threading.Lock()
_PROCESS_MARK = secrets.token_hex(8)


def publish(
    program: Program, device_type: str, plan: Plan, *, for_export: bool
) -> tuple[str, object]:
    """Returns the key, and a pin. The key resolves for as long as the pin lives."""
    handler.install()
    if device_type == "cuda":
        cuda.prepare()
    key = _key(program, device_type, plan)
    if for_export:
        # A key says nothing of weights' values, so an artefact must match in no other process.
        key = f"{key}-{_PROCESS_MARK}-{os.getpid()}"
    is_captured = device_type == "cuda" and not cuda_graphs.obstacle(program, plan)
    weights = cuda_graphs.Weights(key, plan.graph) if is_captured and plan.graph else None
    build = functools.partial(_build, program, device_type, plan, weights)
    runs, write, origin = profiling.Runs(build), _writer(program), program.origin
    placed = tuple(range(len(program.outputs))) if is_captured else plan.placement.results
    change = origin.versions.change if origin.versions.tensors else None
    is_ordered = bool(change) or plan.may_read_torch_memory or origin.options.sync_default_stream
    may_replay = weights.checked_after(change) if weights else change
    on_one_thread = device_type == "cpu" and plan.is_small
    if device_type == "cpu" and not on_one_thread:
        handler.disband_own_team()
    threads = on_one_thread, plan.is_large
    pin = handler.native.register(
        key, runs, write, plan.hides_operands, placed, *threads, is_ordered, may_replay
    )
    if plan.native is not None:
        handler.native.attach_compiled(pin, plan.native)
    return key, pin


def _key(program: Program, device_type: str, plan: Plan) -> str:
    """Returns a key that no other program has had, and that each run of a script gives again."""
    with _keys_lock:
        keys = _keys.setdefault(program, {})
        if device_type not in keys:
            code = str(plan.graph) if plan.graph else program.fingerprint()
            parts = program.label, device_type, program.inputs, program.outputs, code
            digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
            keys[device_type] = f"{digest}-{_uses[digest]}"
            _uses[digest] += 1
        return keys[device_type]


def _build(
    program: Program, device_type: str, plan: Plan, captured: cuda_graphs.Weights | None, index: int
) -> Callable[..., Tensors]:
    """Adds only the wrappers that this program needs. Each costs a tenth of a small call."""
    origin, is_cuda = program.origin, device_type == "cuda"
    device = torch.device("cuda", index) if is_cuda else torch.device("cpu")
    run = plan.build(device)
    for constant in plan.graph.constants.values() if plan.graph and is_cuda else ():
        if is_literal(constant) and constant.device == device:
            # No event orders a call against the stream that would use its memory again.
            constant.record_stream(torch.cuda.current_stream(device))
    if is_cuda and origin.options.sync_default_stream:
        run = cuda.on_default_stream(run, device)
    if captured:
        run = cuda_graphs.Capturer(
            captured, plan, _filling_all(program, plan, run), len(program.inputs)
        )
    # The user's own code may use a GPU wherever the arrays are.
    if is_cuda or not plan.runs_only_aten:
        run = cuda.explaining_memory(run)
    if not origin.versions.tensors or origin.options.has_side_effect:
        return run
    check = origin.versions.check

    def run_on_unchanged_weights(*operands: torch.Tensor) -> Tensors:
        check()
        results = run(*operands)
        # Again, for a weight that changed while the call was reading it.
        check()
        return results

    return run_on_unchanged_weights


def _filling_all(
    program: Program, plan: Plan, run: Callable[..., Tensors]
) -> Callable[..., Tensors]:
    """Returns a function that takes every result's buffer, and leaves no copy to the handler."""
    count, placed, write = len(program.inputs), plan.placement.results, _writer(program)
    others = sorted(set(range(len(program.outputs))).difference(placed))

    def run_and_write(*arrays: torch.Tensor) -> Tensors:
        buffers = arrays[count:]
        write(run(*arrays[:count], *pick(buffers, placed)), {i: buffers[i] for i in others})
        return buffers

    return run_and_write


def _writer(program: Program) -> Callable[[Tensors, dict[int, torch.Tensor]], None]:
    def write(results: Tensors, destinations: dict[int, torch.Tensor]) -> None:
        for position, destination in destinations.items():
            result = results[position]
            if result.layout != torch.strided or result.is_nested:
                raise UnsupportedCodeError(
                    f"{program.describe_output(position)} is a sparse or nested tensor, which JAX "
                    "cannot carry. Return .to_dense() or .to_padded_tensor() of it."
                )
            if (result.shape, result.dtype) != (destination.shape, destination.dtype):
                raise UnsupportedCodeError(
                    f"{program.describe_output(position)} is {Spec.of(result)}, but tracing gave "
                    f"{Spec.of(destination)}. If a custom operator made it, correct its fake "
                    "kernel. Or pass out_shapes= and backend='eager' to make_primitive, and keep "
                    "torch's default dtype fixed."
                )
        sources = [results[i].to(destination.device) for i, destination in destinations.items()]
        copy_into(sources, list(destinations.values()))

    return write
