"""Compiles and loads planned kernels. Importing this imports Triton."""

from typing import Any

import triton
from triton.compiler import ASTSource

from .loading import LoadedKernel
from .many import many_copies
from .planner import Launch, Variant
from .strided import strided_copy
from .toolchain import built
from .transpose import tiled_transpose

KERNELS = {
    "strided_copy": strided_copy,
    "tiled_transpose": tiled_transpose,
    "many_copies": many_copies,
}

# Variants leave out sizes and strides, so there are few of them.
_loaded: dict[tuple[Variant, int], LoadedKernel] = {}


def compile_kernel(launch: Launch, target: Any = None) -> Any:
    """Compiles for `target`, by default the current device. The variant alone decides how."""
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


def load(launch: Launch, device: int) -> LoadedKernel | None:
    """Returns its kernel, or None if Triton cannot build it. `device` must be the current one."""
    key = launch.variant, device
    if key not in _loaded and (new := built(lambda: LoadedKernel(compile_kernel(launch), device))):
        _loaded.setdefault(key, new)
    return _loaded.get(key)
