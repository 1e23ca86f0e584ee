"""Compiles and launches planned kernels. Importing this imports Triton."""

import threading
from collections.abc import Sequence
from typing import Any

import triton
from triton.compiler import ASTSource

from .many import many_copies
from .planner import Launch, Variant
from .strided import strided_copy
from .transpose import tiled_transpose

KERNELS = {
    "strided_copy": strided_copy,
    "tiled_transpose": tiled_transpose,
    "many_copies": many_copies,
}

# Variants leave out sizes and strides, so there are few of them.
_loaded: dict[tuple[Variant, int], Any] = {}
_loading = threading.Lock()


def compile_kernel(launch: Launch, target: Any = None) -> Any:
    """Compiles for `target`, by default the current device.

    `kernel[grid](...)` would inspect every argument on every call, and compile again whenever
    another of them happened to be 1 or a multiple of 16. Here the variant alone decides.
    """
    kernel = KERNELS[launch.variant.kernel]
    constants = dict(launch.variant.constants)
    types = [
        *[_type_like(launch.tensors, "i64")] * 2,
        *(_type_like(value, f"i{launch.variant.index_bits}") for value in launch.geometry),
        *["constexpr"] * len(constants),
    ]
    signature = dict(zip(kernel.arg_names, types, strict=True))
    # There is no floating point here, but Triton 3.9 warns when the choice is left to it.
    options = {"enable_fp_fusion": False}
    return triton.compile(ASTSource(kernel, signature, constants), target, options)


def _type_like(value: int | tuple[int, ...], scalar: str) -> str | tuple[str, ...]:
    return (scalar,) * len(value) if isinstance(value, tuple) else scalar


def run(launch: Launch, sources: Sequence[int], destinations: Sequence[int], device: int) -> None:
    """Enqueues on torch's current stream. `device` must be the current device."""
    compiled = _loaded.get((launch.variant, device)) or _load(launch, device)
    constants = [value for _, value in launch.variant.constants]
    compiled[launch.programs, 1, 1](*launch.arguments(sources, destinations), *constants)


def _load(launch: Launch, device: int) -> Any:
    key = launch.variant, device
    with _loading:
        if key not in _loaded:
            compiled = compile_kernel(launch)
            # Indexing loads the binary onto the device, which Triton does without a lock.
            compiled[1, 1, 1]
            _loaded[key] = compiled
        return _loaded[key]
