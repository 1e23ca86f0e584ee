"""Keeps the folder of compiled libraries to a size."""

import collections
import contextlib
import os
import shutil
import time
from pathlib import Path

from jaxtorch_prim.errors import InvalidValueError

_VARIABLE = "JAXTORCH_PRIM_CACHE_MB"
_DEFAULT_MEGABYTES = 2000
# Another process may be compiling a newer entry, or be about to load it.
_GRACE_SECONDS = 24 * 3600


def size_limit() -> int:
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise InvalidValueError(f"{_VARIABLE} is {text!r}. Set it to a whole number of megabytes.")
    return int(text) * 10**6


def mark_as_used(file: Path) -> None:
    # A folder that is read-only is still good to load from.
    with contextlib.suppress(OSError):
        os.utime(file)


def evict(folder: Path, limit: int) -> None:
    """Removes the entries that were used longest ago, and what killed compilations left."""
    cutoff = time.time() - _GRACE_SECONDS
    entries: dict[str, dict[Path, os.stat_result]] = collections.defaultdict(dict)
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process has removed it.
            status = path.stat()
            if path.name.startswith("building-"):
                if status.st_mtime < cutoff:
                    shutil.rmtree(path)
            elif path.suffix in (".so", ".manifest", ".lock", ".log"):
                entries[path.name.partition(".")[0]][path] = status
    last_used = {key: max(s.st_mtime for s in files.values()) for key, files in entries.items()}
    size = sum(status.st_size for files in entries.values() for status in files.values())
    for key in sorted(entries, key=last_used.__getitem__):
        if size <= limit or last_used[key] >= cutoff:
            break
        for path, status in entries[key].items():
            with contextlib.suppress(OSError):
                path.unlink()
            size -= status.st_size
