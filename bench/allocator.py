"""Settings that make glibc's malloc as good for the other contenders as our pool is for us.

By default glibc returns a step's large blocks to the system, and the next step faults their pages
in again. That can take half of plain PyTorch's time, and says nothing about either library.
Our own contenders keep glibc's defaults, which is what a user has.
"""

import ctypes
import os

_KEEP_PAGES = {
    # Large blocks come from the heap too. `mmap_threshold` would serve only up to 32 MB.
    "mmap_max": 0,
    "trim_threshold": 1 << 40,
    # Transparent huge pages, from glibc 2.35.
    "hugetlb": 1,
}
# Aligning a block leaves scraps beside it. In these caches they keep freed blocks from merging,
# and a step can need twice its tensors' memory. Without the caches, the smallest steps are slower.
_NO_SMALL_CACHES = {"tcache_count": 0, "mxfast": 0}


def environment(*, saves_memory: bool = False) -> dict[str, str]:
    """The variables for a new process, since glibc reads them as it starts."""
    settings = _KEEP_PAGES | (_NO_SMALL_CACHES if saves_memory else {})
    tunables = [f"glibc.malloc.{name}={value}" for name, value in settings.items()]
    if inherited := os.environ.get("GLIBC_TUNABLES"):
        tunables.insert(0, inherited)
    return {"GLIBC_TUNABLES": ":".join(tunables)}


def release_free_pages() -> None:
    """Has glibc return them to the system, whatever its settings."""
    ctypes.CDLL(None).malloc_trim(0)
