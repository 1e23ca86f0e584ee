"""Compiled libraries on disk, shared between processes."""

import fcntl
import pickle
import tempfile
from pathlib import Path

from jaxtorch_prim._compat import inductor as compat
from jaxtorch_prim.backends import cache_folder
from jaxtorch_prim.backends.inductor import eviction
from jaxtorch_prim.backends.inductor.compiler import (
    CompilationFailed,
    Context,
    Job,
    compile_library,
)
from jaxtorch_prim.backends.inductor.recipe import Manifest, Recipe
from jaxtorch_prim.backends.progress import announced
from jaxtorch_prim.ir import operator_table as table


def library_for(
    recipe: Recipe, label: str, *, on_one_thread: bool = False
) -> tuple[Path, Manifest]:
    """Compiles the recipe unless some process has, or waits for one that is doing so."""
    context = Context.current()
    if on_one_thread:
        context = context._replace(threads=1)
    entry = cache_folder.subfolder("inductor") / key(recipe, context)
    if found := _read(entry):
        return found
    eviction.evict(entry.parent, eviction.size_limit())
    notice = f"compiling '{label}' with Inductor. Later runs will find it in {entry.parent}."
    with announced(notice), entry.with_suffix(".lock").open("w") as lock:
        # The system drops the lock of a process that dies.
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _read(entry) or _write(entry, recipe, context)


def key(recipe: Recipe, context: Context) -> str:
    compiler = Path(context.environment["CXX"]).stat()
    parts = recipe, context, compiler.st_size, compiler.st_mtime, _platform(recipe.device_type)
    return cache_folder.digest(repr(parts).encode())


def _read(entry: Path) -> tuple[Path, Manifest] | None:
    """None if it is missing or damaged: loading half a library would end the process."""
    try:
        digest, manifest = pickle.loads(entry.with_suffix(".manifest").read_bytes())
        library = _library(entry, digest)
        eviction.mark_as_used(library)
        return (library, manifest) if cache_folder.digest(library.read_bytes()) == digest else None
    except Exception:  # Unpickling damaged bytes can raise anything.
        return None


def _write(entry: Path, recipe: Recipe, context: Context) -> tuple[Path, Manifest]:
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="building-") as folder:
        built, described = Path(folder, "library.so"), Path(folder, "manifest")
        try:
            manifest = compile_library(Job(recipe, context, str(built)))
        except CompilationFailed as failure:
            raise _summarised(str(failure), entry.with_suffix(".log")) from None
        digest = cache_folder.digest(built.read_bytes())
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


def _platform(device_type: str) -> tuple[object, ...]:
    """The machine, and this backend's own source."""
    sources = Path(__file__).parent, Path(compat.__file__), Path(table.__file__)
    return *cache_folder.machine(device_type), cache_folder.source_digest(*sources)
