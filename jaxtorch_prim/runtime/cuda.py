"""What a call needs on CUDA, beyond the streams and events that the native handler sets."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable

import torch

from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.runtime.handler import address_in, native

SHIM_FUNCTIONS = (
    "aoti_torch_get_current_cuda_stream",
    "aoti_torch_create_cuda_stream_guard",
    "aoti_torch_delete_cuda_stream_guard",
)

DRIVER_FUNCTIONS = (
    "cuEventCreate",
    "cuEventRecord",
    "cuStreamWaitEvent",
    "cuMemcpyDtoDAsync_v2",
    "cuGraphLaunch",
    "cuLaunchKernel",
)
_DRIVER = "libcuda.so.1"
_SHARE_OF_MEMORY = (
    "JAX takes 75% of the GPU's memory when it starts, and torch allocates from the rest. Set "
    "XLA_PYTHON_CLIENT_PREALLOCATE=false, or a lower XLA_CLIENT_MEM_FRACTION, before starting."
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
        native.use_cuda_driver(*(address_in(_DRIVER, name) for name in DRIVER_FUNCTIONS))
        if _preallocates_by_default():
            warnings.warn(f"Torch may run out of memory. {_SHARE_OF_MEMORY}", stacklevel=1)


def _preallocates_by_default() -> bool:
    """Whether the user has left all of JAX's settings for memory as they come."""
    setting = os.environ.get
    return (
        setting("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
        and setting("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() != "platform"
        and not (setting("XLA_CLIENT_MEM_FRACTION") or setting("XLA_PYTHON_CLIENT_MEM_FRACTION"))
    )


def new_stream(device: int) -> torch.cuda.Stream:
    """Returns a stream that is not from torch's pool, on the current device. It is never freed."""
    handle, non_blocking = ctypes.c_void_p(), 1
    if status := ctypes.CDLL(_DRIVER).cuStreamCreate(ctypes.byref(handle), non_blocking):
        raise RuntimeError(f"cuStreamCreate gave error {status}")
    return torch.cuda.get_stream_from_external(handle.value or 0, device)


def on_default_stream(run: Callable[..., Tensors], device: torch.device) -> Callable[..., Tensors]:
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
            error.add_note(_SHARE_OF_MEMORY)
            raise

    return run_and_explain
