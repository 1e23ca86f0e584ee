"""What a call needs on CUDA, beyond the stream guard that the native handler sets."""

import functools
from collections.abc import Callable

import torch

from jaxtorch_prim.programs.origin import Origin
from jaxtorch_prim.runtime.handler import address_in, native
from jaxtorch_prim.tracing.guard import Tensors

SHIM_FUNCTIONS = (
    "aoti_torch_get_current_cuda_stream",
    "aoti_torch_create_cuda_stream_guard",
    "aoti_torch_delete_cuda_stream_guard",
)


def shim_addresses() -> list[int]:
    return [address_in("libtorch_cuda.so", name) for name in SHIM_FUNCTIONS]


@functools.cache
def prepare() -> None:
    """Without a usable device, lowering still works and the handler reports the problem."""
    # A ROCm build of torch also says that CUDA is available.
    if torch.version.cuda and torch.cuda.is_available():
        torch.cuda.init()
        native.use_cuda_shim(*shim_addresses())


def ordered(
    run: Callable[..., Tensors], origin: Origin, device: torch.device, reads_unwatched: bool
) -> Callable[..., Tensors]:
    """Orders a call against torch's own streams, which XLA's stream never waits for by itself.

    `reads_unwatched` says that it may read torch's memory beyond the snapshot's tensors.
    """
    if origin.options.sync_default_stream:
        run = _on_default_stream(run, device)
    elif not (origin.snapshot.tensors or reads_unwatched):
        return run

    def run_in_order(*operands: torch.Tensor) -> Tensors:
        ours = torch.cuda.current_stream(device)
        others = [torch.cuda.default_stream(device)]
        if caller := native.caller_stream():
            others.append(torch.cuda.get_stream_from_external(caller, device))
        for other in others:
            ours.wait_stream(other)
        try:
            return run(*operands)
        finally:
            # Also keeps torch from reusing a freed weight's memory while the call reads it.
            for other in others:
                other.wait_stream(ours)

    return run_in_order


def _on_default_stream(run: Callable[..., Tensors], device: torch.device) -> Callable[..., Tensors]:
    """Moves the whole call to stream 0.

    Events around the call would not do: a kernel on stream 0 would still race with the operators
    before and after it in the same call.
    """

    def run_on_default(*operands: torch.Tensor) -> Tensors:
        ours, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        default.wait_stream(ours)
        try:
            with torch.cuda.stream(default):
                results = run(*operands)
        finally:
            ours.wait_stream(default)
        # They were allocated on stream 0, and are freed while XLA's stream is still copying them.
        for result in results:
            if result.device == device:
                result.record_stream(ours)
        return results

    return run_on_default


def explaining_memory(run: Callable[..., Tensors]) -> Callable[..., Tensors]:
    def run_and_explain(*operands: torch.Tensor) -> Tensors:
        try:
            return run(*operands)
        except torch.OutOfMemoryError as error:
            error.add_note(
                "JAX takes 75% of the GPU's memory when it starts, and torch allocates from the "
                "rest. Set XLA_PYTHON_CLIENT_PREALLOCATE=false, or a lower "
                "XLA_CLIENT_MEM_FRACTION, before starting."
            )
            raise

    return run_and_explain
