"""Loads the native handler and registers it with XLA, at the first lowering."""

import atexit
import contextlib
import ctypes
import functools
import os

import jax
import torch

from jaxtorch_prim import _native as native
from jaxtorch_prim._compat.torch_modes import AMBIENT_PROBES, clean_thread_state, no_dispatch_modes
from jaxtorch_prim._compat.torch_tensors import (
    HOST_ALLOCATOR,
    TORCH_EXTENSION,
    can_revoke_storage,
    revoke_if_shared,
)

TARGET_NAME = "jaxtorch_prim_call"
_END_TEAM = "omp_pause_resource_all"
_THREAD_CONTROLS = (
    "torch_get_num_threads",
    "omp_set_num_threads",
    "MKL_Set_Num_Threads_Local",
    _END_TEAM,
)

_KEPT_OPERAND = (
    "This tensor was an operand of a call that has ended, and XLA has taken its memory back. "
    "Clone a tensor to keep it past the call."
)


@functools.cache
def install() -> None:
    native.use_exchange_api(torch.Tensor.__dlpack_c_exchange_api__)
    native.use_revoke(_revoke)
    native.use_torch_state(AMBIENT_PROBES, clean_thread_state)
    native.use_thread_controls(*map(_thread_control, _THREAD_CONTROLS))
    if os.environ.get("JAXTORCH_PRIM_MEMORY_POOL") != "0":
        native.use_pool(*HOST_ALLOCATOR)
    bundle = {"instantiate": native.cpu_instantiate, "execute": native.cpu_execute}
    jax.ffi.register_ffi_target(TARGET_NAME, bundle, platform="cpu")
    jax.ffi.register_ffi_target(TARGET_NAME, native.cuda_execute, platform="CUDA")


def address_in(library: str, function: str) -> int:
    """In one of torch's libraries or in those that it links. Raises AttributeError."""
    # Torch loads the library privately. This finds that copy, wherever it was installed.
    loaded = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    return ctypes.cast(loaded[function], ctypes.c_void_p).value or 0


@functools.cache
def _thread_control(function: str) -> int:
    try:
        return address_in(TORCH_EXTENSION, function)
    except AttributeError:  # Torch can be built without OpenMP or MKL.
        return 0


def disband_own_team() -> None:
    """Ends this thread's idle OpenMP threads. Torch starts them again if the thread needs them.

    With a second team in the process, a call's own team would sleep between its operators.
    """
    if address := _thread_control(_END_TEAM):
        softly = 1
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)(softly)


def _revoke(operand: torch.Tensor) -> None:
    """An exception that the torch code keeps holds every frame above it, and so the operands."""
    with no_dispatch_modes():
        if can_revoke_storage():
            # The alias makes the storage count as shared.
            revoke_if_shared(operand.detach(), _KEPT_OPERAND)
        else:
            operand.data = operand.clone()


def wait_for_pending_calls() -> None:
    for array in jax.live_arrays():
        # A failed computation is reported to whoever reads its result.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


# At import, so that the exit handlers that a program registers later can still make calls.
@atexit.register
def _close() -> None:
    """Lets declared side effects happen. Other queued calls have no one left to read them."""
    try:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
    finally:
        native.close()
