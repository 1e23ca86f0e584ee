"""Copies tensors of any layout into dense, row-major buffers."""

from collections.abc import Sequence
from typing import Any

import torch

from .planner import DriverLaunch, Launch, Plan, Request, plan
from .toolchain import triton_is_usable

_KERNEL_DEVICES = ("cuda",)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def copy_into(sources: Sequence[torch.Tensor], destinations: Sequence[torch.Tensor]) -> None:
    """Writes each source's values into its destination, on torch's current stream.

    All tensors are on one device. A destination is dense and row-major, has its source's shape
    and dtype, and overlaps no source, unless that source is the very same memory and layout.
    Never synchronises, and keeps no reference to a tensor.
    """
    if len(sources) != len(destinations):
        raise ValueError(f"Got {len(sources)} sources for {len(destinations)} destinations.")
    plain: Sequence[int] = range(len(sources))
    if destinations and destinations[0].device.type in _KERNEL_DEVICES:
        chosen, reads, writes = plan_copies(sources, destinations)
        if not chosen.launches or _launch(chosen, reads, writes, destinations[0].get_device()):
            plain = chosen.plain
    for position in plain:
        source = sources[position]
        # Autograd would tie the destination to the source's graph, and so keep that alive.
        destinations[position].copy_(source.detach() if source.requires_grad else source)


def plan_copies(
    sources: Sequence[torch.Tensor], destinations: Sequence[torch.Tensor]
) -> tuple[Plan, list[int], list[int]]:
    """The plan, and the addresses to read and to write. Works on any device."""
    # Zero marks memory that does not hold the values: a subclass may keep them elsewhere, a
    # conjugate or negative bit changes them, and a ZeroTensor's address is zero already.
    reads = [
        source.data_ptr()
        if type(source) in _PLAIN_TYPES and not (source.is_conj() or source.is_neg())
        else 0
        for source in sources
    ]
    writes = [destination.data_ptr() for destination in destinations]
    requests: list[Request] = [
        (source.shape, source.stride(), source.itemsize, read & 15, write & 15, read == write)
        if read
        else None
        for source, read, write in zip(sources, reads, writes, strict=True)
    ]
    return plan(tuple(requests)), reads, writes


def dense_copies(
    sources: Sequence[int], destinations: Sequence[int], sizes: Sequence[int]
) -> tuple[list[tuple[int, int, int]], list[DriverLaunch]]:
    """Plans copies of so many bytes on the current device, for native code to make later.

    Returns each memcpy's destination, source and size, and the launches that make the rest. The
    addresses are only passed on, so they may be placeholders for any that are multiples of 16.
    """
    chosen = plan(tuple(((size,), (1,), 1, 0, 0, False) for size in sizes))
    plain, launches = list(chosen.plain), []
    for launch in chosen.launches:
        if kernel := _kernel_for(launch, torch.cuda.current_device()):
            arguments = launch.arguments(sources, destinations)
            launches.append(kernel.for_driver(launch.programs, *arguments))
        else:
            assert isinstance(launch.tensors, tuple)  # Dense copies launch only to share a kernel.
            plain += dict.fromkeys(launch.tensors)
    return [(destinations[i], sources[i], sizes[i]) for i in plain], launches


def _kernel_for(launch: Launch, device: int) -> Any:
    """Returns a `LoadedKernel`, or None if Triton cannot build it."""
    if not triton_is_usable():
        return None
    from . import launcher

    return launcher.load(launch, device)


def _launch(chosen: Plan, reads: list[int], writes: list[int], device: int) -> bool:
    """Returns whether Triton ran every launch. If not, all the copies can be made again."""
    with torch.cuda.device(device):
        for launch in chosen.launches:
            kernel = _kernel_for(launch, device)
            if kernel is None:
                return False
            kernel.launch(launch.programs, *launch.arguments(reads, writes))
    return True
