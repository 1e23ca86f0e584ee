"""Loads the native handler and registers it with XLA, at the first lowering."""

import atexit
import contextlib
import functools
import importlib.util

import jax
import torch

if importlib.util.find_spec("jaxtorch_prim._native") is None:
    raise ImportError(
        "jaxtorch_prim's native handler is not built. Run `pip install .` or `make build` in the "
        "checkout. If it is installed, leave the checkout's folder, whose sources hide it."
    )

from jaxtorch_prim import _native as native

TARGET_NAME = "jaxtorch_prim_call"


@functools.cache
def install() -> None:
    native.use_exchange_api(torch.Tensor.__dlpack_c_exchange_api__)
    bundle = {"instantiate": native.cpu_instantiate, "execute": native.cpu_execute}
    jax.ffi.register_ffi_target(TARGET_NAME, bundle, platform="cpu")
    jax.ffi.register_ffi_target(TARGET_NAME, native.cuda_execute, platform="CUDA")
    atexit.register(_close)


def wait_for_pending_calls() -> None:
    for array in jax.live_arrays():
        # A failed computation is reported to whoever reads its result.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


def _close() -> None:
    """Lets declared side effects happen. Other queued calls have no one left to read them."""
    try:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
    finally:
        native.close()
