"""The folder that keeps compiled code and choices between runs, and what their keys are made of."""

import contextlib
import functools
import hashlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

from jaxtorch_prim.errors import SetupError

_CPU_INFO = Path("/proc/cpuinfo")


def subfolder(backend: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("JAXTORCH_PRIM_CACHE_DIR") or Path(caches, "jaxtorch_prim")
    folder = Path(root, backend).absolute()
    with explaining_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    """Takes a result of `subfolder`."""
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"backend={folder.name!r} cannot keep its work in {folder} ({error.strerror}). Set "
            "JAXTORCH_PRIM_CACHE_DIR to a folder that you can write to."
        ) from None


def machine(device_type: str) -> tuple[object, ...]:
    """Returns torch's build, and the processor that code is tuned to."""
    gpu = torch.cuda.get_device_capability(0) if device_type == "cuda" else None
    build = torch.__version__, torch.version.git_version, platform.libc_ver()
    return *build, platform.machine(), _processor(), gpu


def _processor() -> list[str]:
    """Its instruction sets. Linux lists all that a compiler may use, and torch lists fewer."""
    if not _CPU_INFO.exists():
        return sorted(f"{name}: {value}" for name, value in torch.cpu.get_capabilities().items())
    first_core = _CPU_INFO.read_text().partition("\n\n")[0].splitlines()
    return [line for line in first_core if line.startswith(("vendor", "flags", "Features"))]


@functools.cache
def source_digest(*paths: Path) -> str:
    """Takes Python files, and folders of them."""
    files = (file for path in paths for file in sorted(path.rglob("*.py")) or [path])
    return digest(b"".join(file.read_bytes() for file in files))


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
