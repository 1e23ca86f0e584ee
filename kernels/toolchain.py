"""Finds out, once, whether Triton kernels can be launched here."""

import functools
import importlib
import os
import shutil
import sysconfig
import threading
import warnings
from pathlib import Path
from typing import Any

import torch

MIN_TRITON = (3, 6)

_usable: bool | None = None
_checking = threading.Lock()


def triton_is_usable() -> bool:
    """Warns the first time the answer is no."""
    global _usable
    if _usable is None:
        with _checking:
            if _usable is None:
                problem = find_problem()
                _usable = problem is None
                if problem:
                    warnings.warn(
                        f"jaxtorch_prim is using torch's copy_ in place of its layout kernels, "
                        f"and torch's random kernels in place of its own, which can be slower: "
                        f"{problem}",
                        RuntimeWarning,
                        stacklevel=2,
                    )
    return bool(_usable)


@functools.cache
def can_draw_on(device: torch.device) -> bool:
    """Whether the random kernels run there. They need Ampere's bfloat16 and TF32."""
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and triton_is_usable()


@functools.cache
def load(name: str) -> Any:
    """Returns a module of kernels, and so imports Triton."""
    return importlib.import_module(f".{name}", __package__)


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
