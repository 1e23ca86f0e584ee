"""Makes and destroys CUDA graphs. Those that replay on one stream share their memory.

Such graphs run one after another, and none leaves a result in its temporaries. So one pool serves
them all, with one workspace for cuBLAS, which is 32 MiB on an H100.
"""

import contextlib
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from jaxtorch_prim._compat.torch_tensors import abandon_capture
from jaxtorch_prim.ir.draws import GLOBAL_GENERATORS
from jaxtorch_prim.runtime import cuda


@dataclasses.dataclass
class _Arena:
    """What the graphs of one replaying stream share. Torch frees the pool with the last of them."""

    # They are captured here, since other threads enqueue on XLA's stream and on torch's pooled
    # ones. cuBLAS keeps a workspace for each stream, so this one's comes from the pool.
    stream: torch.cuda.Stream
    pool: Any  # From `graph_pool_handle`, whose type is private.
    graphs: set[torch.cuda.CUDAGraph]


# By the device and the handle of the stream that replays. Each has at least one graph.
_arenas: dict[tuple[int, int], _Arena] = {}
_retired: list[torch.cuda.CUDAGraph] = []
# Held to capture a graph or to destroy one, which would break a capture. No one waits for it.
_busy = threading.Lock()


def capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph | None:
    """Returns a graph of `run`'s kernels, to replay on the current stream until it is retired.

    Returns None if another thread is in the way, and raises if the capture fails.
    """
    try:
        with contextlib.ExitStack() as held:
            for lock in (GLOBAL_GENERATORS, _busy):
                if not lock.acquire(blocking=False):
                    return None
                held.callback(lock.release)
            return _capture(run)
    finally:
        retire(())


def retire(graphs: Iterable[torch.cuda.CUDAGraph]) -> None:
    """Destroys graphs that will not be replayed again: now, or once the current capture ends."""
    _retired.extend(graphs)
    if not _busy.acquire(blocking=False):
        return
    try:
        while _retired:
            graph = _retired.pop()
            for place, arena in list(_arenas.items()):
                arena.graphs.discard(graph)
                if not arena.graphs:
                    del _arenas[place]
            graph.reset()
    finally:
        _busy.release()


def _capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    device = torch.cuda.current_device()
    place = device, torch.cuda.current_stream().cuda_stream
    arena = _arenas.get(place)
    if arena is None:
        arena = _Arena(cuda.new_stream(device), torch.cuda.graph_pool_handle(), set())
    graph = torch.cuda.CUDAGraph()
    try:
        with _no_collection(), torch.cuda.stream(arena.stream), _capturing(graph, device, arena):
            run()
    except Exception:
        _retired.append(graph)
        raise
    arena.graphs.add(graph)
    _arenas[place] = arena
    return graph


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph or a JAX array, and a capture forbids the calls that free those."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: int, arena: _Arena) -> Iterator[None]:
    """`torch.cuda.graph` would wait for the device, and let other threads break the capture."""
    generator = torch.cuda.default_generators[device]
    state = generator.graphsafe_get_state()
    # A capture takes over the generator's state, and other threads could then not draw.
    generator.graphsafe_set_state(generator.clone_state())
    try:
        try:
            graph.capture_begin(arena.pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_capture(device, arena.pool)
            raise
