"""Makes NVIDIA's wheels serve as the CUDA toolkit that Inductor compiles and links against."""

import ctypes
import importlib.util
import os
import re
import shutil
from pathlib import Path

import torch


def use_wheels_without_a_toolkit() -> None:
    """Call it before Inductor is imported, which reads CUDA_HOME once."""
    nvcc = shutil.which("nvcc")
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    toolkit = Path(chosen or (Path(nvcc).parents[1] if nvcc else "/usr/local/cuda"))
    if not (toolkit / "include/cuda.h").exists() and (wheels := _wheels()):
        os.environ["CUDA_HOME"] = str(wheels)


def linker_path(folder: Path) -> str:
    """Returns LIBRARY_PATH, with this folder for the unversioned names that only a toolkit has."""
    ctypes.CDLL("libcuda.so.1")
    drivers = re.findall(r"/.*/libcuda\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)
    runtimes = sorted(wheels.glob("lib/libcudart.so.*")) if (wheels := _wheels()) else []
    for library in map(Path, [*drivers[:1], *runtimes[:1]]):
        (folder / f"{library.name.partition('.')[0]}.so").symlink_to(library)
    return os.pathsep.join(filter(None, [os.environ.get("LIBRARY_PATH"), str(folder)]))


def _wheels() -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    version = f"cu{(torch.version.cuda or '').partition('.')[0]}"
    folders = (Path(root, version) for root in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if (folder / "include/cuda.h").exists()), None)
