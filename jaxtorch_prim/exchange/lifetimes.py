"""Keeps shared device memory from being reused while the borrower's kernels are still queued.

DLPack hands memory back when the borrower drops its last reference. On a GPU that can be before
the borrower's stream has read it, and the owner's allocator knows nothing of that stream. So a
dropped loan waits here, behind a fence on the borrower's stream, until a later exchange finds
the fence passed. Nothing blocks, and the garbage collector never calls into CUDA or JAX.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import torch

# A fence tells whether all the work queued before it has finished.
Fence = Callable[[], bool]
PlaceFence = Callable[[], Fence]

_dropped: deque[tuple[torch.Tensor, PlaceFence]] = deque()
_fenced: list[tuple[torch.Tensor, Fence]] = []
_sweeping = threading.Lock()


def lend(owner: torch.Tensor, place_fence: PlaceFence) -> torch.Tensor:
    """An alias of `owner`, whose memory outlives the alias and its views until a fence passes."""
    # DLPack gives the alias a storage of its own, whose end can be observed.
    alias = torch.from_dlpack(torch.utils.dlpack.to_dlpack(owner))
    weakref.finalize(alias.untyped_storage(), _dropped.append, (owner, place_fence)).atexit = False
    return alias


def release_finished() -> None:
    """Fences the loans dropped since the last call, and ends those whose fence has passed."""
    if not (_dropped or _fenced) or _is_capturing() or not _sweeping.acquire(blocking=False):
        return
    try:
        fences: dict[PlaceFence, Fence] = {}
        for _ in range(len(_dropped)):
            owner, place_fence = _dropped[0]
            if place_fence not in fences:
                fences[place_fence] = place_fence()
            _fenced.append((owner, fences[place_fence]))
            _dropped.popleft()
        _fenced[:] = [loan for loan in _fenced if not loan[1]()]
    finally:
        _sweeping.release()


def _is_capturing() -> bool:
    """Querying an event would abort the capture of a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# Both are cached so that loans dropped together share one fence.
@lru_cache(maxsize=256)
def fences_on_torch_stream(stream: torch.cuda.Stream) -> PlaceFence:
    return lambda: stream.record_event().query


@lru_cache(maxsize=256)
def fences_on_jax_device(platform: str, index: int) -> PlaceFence:
    """JAX runs a GPU's computations in order on one stream, so a trivial one marks the spot."""
    (device,) = (d for d in jax.local_devices(backend=platform) if d.local_hardware_id == index)

    def place_fence() -> Fence:
        with jax.ensure_compile_time_eval():
            marker: Any = jax.lax.neg(jax.device_put(np.float32(0), device))
        return marker.is_ready

    return place_fence
