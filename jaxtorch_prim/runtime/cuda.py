"""What a call needs on CUDA, beyond the stream guard that the native handler sets."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from jaxtorch_prim.programs.program import Tensors
from jaxtorch_prim.programs.source import Source
from jaxtorch_prim.runtime.handler import native

SHIM_FUNCTIONS = (
    "aoti_torch_get_current_cuda_stream",
    "aoti_torch_create_cuda_stream_guard",
    "aoti_torch_delete_cuda_stream_guard",
)


def shim_addresses() -> list[int]:
    # Torch loads the library privately, so its symbols have to be looked up by its path.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in SHIM_FUNCTIONS]


@functools.cache
def prepare() -> None:
    """Without a usable device, lowering still works and the handler reports the problem."""
    if torch.cuda.is_available():
        torch.cuda.init()
        native.use_cuda_shim(*shim_addresses())


def ordered(
    run: Callable[..., Tensors], source: Source, device: torch.device, is_eager: bool
) -> Callable[..., Tensors]:
    """Orders a call against torch's own streams, which XLA's stream never waits for by itself."""
    options = source.options
    # Only tracing finds every captured tensor, so eager code is assumed to read some.
    reads_torch_memory = bool(source.watch.tensors) or is_eager
    if not (reads_torch_memory or options.sync_default_stream):
        return run

    def run_in_order(*operands: torch.Tensor) -> Tensors:
        ours = torch.cuda.current_stream(device)
        others = [torch.cuda.default_stream(device)]
        if caller := native.caller_stream():
            others.append(torch.cuda.get_stream_from_external(caller, device))
        for other in others:
            ours.wait_stream(other)
        if options.sync_default_stream:
            others[0].wait_stream(ours)
        try:
            return run(*operands)
        finally:
            if options.sync_default_stream:
                ours.wait_stream(others[0])
            for other in others:
                other.wait_stream(ours)

    return run_in_order


def explain_out_of_memory(error: torch.OutOfMemoryError) -> None:
    error.add_note(
        "JAX takes 75% of the GPU's memory when it starts, and torch allocates from the rest. Set "
        "XLA_PYTHON_CLIENT_PREALLOCATE=false, or a lower XLA_CLIENT_MEM_FRACTION, before starting."
    )
