"""The most memory that one run adds to what was in use before it."""

import gc
import re
import statistics
from pathlib import Path

import torch

from bench import allocator
from bench.case import DEVICE, Compiled, Run
from jaxtorch_prim import _native


def peak(run: Run, repeats: int = 3) -> float:
    """In bytes. The weights and inputs were there before, so they are not counted."""
    once = _on_device if DEVICE.type == "cuda" else _on_host
    return statistics.median(once(run) for _ in range(repeats))


def _on_host(run: Run) -> int:
    gc.collect()
    # Otherwise a run would reuse, unseen, the pages that an earlier one has freed.
    allocator.release_free_pages()
    _native.trim_pool()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident()
    run()
    return _status("VmHWM") - before


def resident() -> int:
    """The bytes that this process has in memory."""
    return _status("VmRSS")


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found.group(1)) << 10


def _on_device(run: Run) -> int:
    """Torch's allocator's peak, and the buffers that XLA has planned."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    used = torch.cuda.max_memory_allocated() - before
    if isinstance(run, Compiled) and (
        planned := run.jitted.lower(*run.args).compile().memory_analysis()
    ):
        used += planned.temp_size_in_bytes + planned.output_size_in_bytes
    return used
