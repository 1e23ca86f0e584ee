"""Finds out whether Triton's kernels can run here. If not, torch's take over, with one warning."""

import functools
import os
import shutil
import sysconfig
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

MIN_TRITON = (3, 6)

T = TypeVar("T")

_usable: bool | None = None
_noise_kernels: dict[tuple[str, torch.dtype, int], Any] = {}
_giving_up = threading.Lock()


def triton_is_usable() -> bool:
    """Whether it is worth asking Triton for another kernel. Warns the first time that it is not."""
    global _usable
    if _usable is None:
        if problem := find_problem():
            _give_up(problem)
        with _giving_up:
            if _usable is None:
                _usable = True
    return bool(_usable)


def built(build: Callable[[], T]) -> T | None:
    """Returns what `build` compiles and loads with Triton, or None if Triton cannot.

    Threads may build the same kernel at once. Loading one can wait for the GPU, which no thread may
    do while it holds a lock that another GPU's thread needs.
    """
    if not triton_is_usable():
        return None
    try:
        return build()
    except Exception as error:  # From the file system, a compiler or the driver.
        summary = str(error).strip().partition("\n")[0]
        _give_up(
            f"Triton could not build a kernel ({type(error).__name__}: {summary}). It needs a C "
            "compiler that works, and a cache that it can write to: see TRITON_CACHE_DIR."
        )
        return None


def _give_up(problem: str) -> None:
    global _usable
    with _giving_up:
        has_warned, _usable = _usable is False, False
    if not has_warned:
        warnings.warn(
            "jaxtorch_prim is using torch's copy_ in place of its layout kernels, and torch's "
            f"random kernels in place of its own, which can be slower: {problem}",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.cache
def can_draw_on(device: torch.device) -> bool:
    """Whether the random kernels are written for it. They need Ampere's bfloat16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def noise_kernel(kind: str, dtype: torch.dtype, words: int) -> Any:
    """Returns a `noise.Noise`, or None if it cannot be built.

    The answer never changes, even if Triton fails later. Torch's kernel gives other numbers, and a
    backward pass that draws again must get its forward pass's.
    """
    variant = kind, dtype, words

    def build() -> Any:
        from .noise import Noise

        return Noise(*variant)

    if variant not in _noise_kernels:
        _noise_kernels.setdefault(variant, built(build))
    return _noise_kernels[variant]


def find_problem() -> str | None:
    """What stops the kernels from running, and the fix."""
    if torch.version.hip:
        return "they are written for CUDA, and this torch is built for ROCm."
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}). Run `pip install triton`."
    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON:
        return f"Triton {triton.__version__} is too old. Run `pip install 'triton>=3.6'`."
    if triton.knobs.runtime.interpret:
        # The interpreter would read the kernels' device addresses from the host.
        return "Triton's interpreter is on. Unset TRITON_INTERPRET."
    if triton.knobs.build.impl:
        return None

    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton's launcher needs a C compiler, and {' or '.join(compilers)} was not found. "
            "Install gcc, or point CC at a compiler."
        )
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton's launcher needs Python.h. Install Python's headers (python3-dev)."
    return None
