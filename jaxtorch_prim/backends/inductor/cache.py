"""Compiled libraries on disk, shared between processes."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import pickle
import platform
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from jaxtorch_prim._compat import inductor as compat
from jaxtorch_prim.backends.inductor import eviction
from jaxtorch_prim.backends.inductor.compiler import (
    CompilationFailed,
    Context,
    Job,
    compile_library,
)
from jaxtorch_prim.backends.inductor.recipe import Manifest, Recipe
from jaxtorch_prim.errors import SetupError
from jaxtorch_prim.ir import operator_table as table

_CPU_INFO = Path("/proc/cpuinfo")
_NOTICE_SECONDS = 3
_log = logging.getLogger("jaxtorch_prim")


def library_for(
    recipe: Recipe, label: str, *, on_one_thread: bool = False
) -> tuple[Path, Manifest]:
    """Compiles the recipe unless some process has, or waits for one that is doing so."""
    context = Context.current()
    if on_one_thread:
        context = context._replace(threads=1)
    entry = _folder() / key(recipe, context)
    if found := _read(entry):
        return found
    eviction.evict(entry.parent, eviction.size_limit())
    with _announced(label, entry.parent), entry.with_suffix(".lock").open("w") as lock:
        # The system drops the lock of a process that dies.
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _read(entry) or _write(entry, recipe, context)


def key(recipe: Recipe, context: Context) -> str:
    compiler = Path(context.environment["CXX"]).stat()
    parts = recipe, context, compiler.st_size, compiler.st_mtime, _platform(recipe.device_type)
    return _digest(repr(parts).encode())


def _read(entry: Path) -> tuple[Path, Manifest] | None:
    """None if it is missing or damaged: loading half a library would end the process."""
    try:
        digest, manifest = pickle.loads(entry.with_suffix(".manifest").read_bytes())
        library = _library(entry, digest)
        eviction.mark_as_used(library)
        return (library, manifest) if _digest(library.read_bytes()) == digest else None
    except Exception:  # Unpickling damaged bytes can raise anything.
        return None


def _write(entry: Path, recipe: Recipe, context: Context) -> tuple[Path, Manifest]:
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as folder:
        built, described = Path(folder, "library.so"), Path(folder, "manifest")
        try:
            manifest = compile_library(Job(recipe, context, str(built)))
        except CompilationFailed as failure:
            raise _summarised(str(failure), entry.with_suffix(".log")) from None
        digest = _digest(built.read_bytes())
        described.write_bytes(pickle.dumps((digest, manifest)))
        # Renamed, so that no reader sees a part, and no loaded library is overwritten.
        library = built.replace(_library(entry, digest))
        described.replace(entry.with_suffix(".manifest"))
    return library, manifest


def _summarised(report: str, log: Path) -> CompilationFailed:
    log.write_text(report)
    lines = report.strip().splitlines()
    errors = [line for line in lines if "error: " in line] or [
        line for line in reversed(lines) if "Error: " in line
    ]
    return CompilationFailed(f"{(errors or lines[::-1])[0].strip()} (all of it is in {log})")


def _library(entry: Path, digest: str) -> Path:
    # Named by its contents too, since the loader takes one path for one library.
    return entry.with_suffix(f".{digest[:8]}.so")


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("JAXTORCH_PRIM_CACHE_DIR") or Path(caches, "jaxtorch_prim")
    folder = Path(root, "inductor").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"backend='inductor' cannot keep compiled code in {folder} ({error.strerror}). Set "
            "JAXTORCH_PRIM_CACHE_DIR to a folder that you can write to."
        ) from None
    return folder


@contextlib.contextmanager
def _announced(label: str, folder: Path) -> Iterator[None]:
    message = "jaxtorch_prim: compiling '%s' with Inductor. Later runs will find it in %s."
    timer = threading.Timer(_NOTICE_SECONDS, _log.warning, (message, label, folder))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@functools.cache
def _platform(device_type: str) -> tuple[object, ...]:
    """Torch's build, the processor that the code is tuned to, and this backend's own source."""
    sources = [
        *sorted(Path(__file__).parent.glob("*.py")),
        *map(Path, (compat.__file__, table.__file__)),
    ]
    own = _digest(b"".join(path.read_bytes() for path in sources))
    gpu = torch.cuda.get_device_capability(0) if device_type == "cuda" else None
    build = torch.__version__, torch.version.git_version, platform.libc_ver()
    return *build, platform.machine(), _processor(), gpu, own


def _processor() -> list[str]:
    """Its instruction sets. Linux lists all that a compiler may use, and torch lists fewer."""
    if not _CPU_INFO.exists():
        return sorted(f"{name}: {value}" for name, value in torch.cpu.get_capabilities().items())
    first_core = _CPU_INFO.read_text().partition("\n\n")[0].splitlines()
    return [line for line in first_core if line.startswith(("vendor", "flags", "Features"))]


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
