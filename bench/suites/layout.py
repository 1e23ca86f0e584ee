"""The kernels that write a result of any layout into one of XLA's dense buffers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from bench.case import DEVICE, OURS, Case, Run, Target
from jaxtorch_prim.kernels.copy import copy_into

COPY, DENSE = "torch's copy_", "dense device copy"
SMALL_RESULTS = 200

Copy = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]


def cases(quick: bool) -> Iterator[Case]:
    megabytes = 1 if quick else 256
    for dtype in (torch.int8, torch.int16, torch.int32):
        count = (megabytes << 20) // dtype.itemsize
        gain = 2 if dtype.itemsize <= 2 else 1
        suffix = f"{dtype.itemsize}-byte elements, {megabytes} MB"
        yield _large(f"Transpose, {suffix}", _random(dtype, count).view(-1, 4096).mT, gain)
        images = _random(dtype, count).view(-1, 64, 64, 64)
        yield _large(f"NCHW to NHWC, {suffix}", images.permute(0, 2, 3, 1), gain)

    count = (megabytes << 20) // 4
    heads = _random(torch.int32, count).view(-1, 128, 16, 64).transpose(1, 2)
    yield _large(f"Swap of attention heads and tokens, {megabytes} MB", heads, 1)
    halves = _random(torch.int32, 2 * count).view(-1, 2048)[:, :1024]
    yield _large(f"First half of each row, {megabytes} MB", halves, 1)

    shapes = [(256,), (1024,), (64, 64), (256, 64)]
    small = [torch.randn(shapes[i % len(shapes)], device=DEVICE) for i in range(SMALL_RESULTS)]
    yield Case(
        f"{SMALL_RESULTS} small results",
        {COPY: partial(_copying, _one_by_one, small), OURS: partial(_copying, copy_into, small)},
        targets=(Target(COPY, 5),),
        tolerance=0,
    )


def _large(name: str, source: torch.Tensor, gain: float) -> Case:
    return Case(
        name,
        {
            COPY: partial(_copying, _one_by_one, [source]),
            OURS: partial(_copying, copy_into, [source]),
            DENSE: lambda: _copying(_one_by_one, [source.contiguous()]),
        },
        targets=(Target(DENSE, 0.85), Target(COPY, gain)),
        tolerance=0,
    )


def _random(dtype: torch.dtype, count: int) -> torch.Tensor:
    return torch.randint(-128, 128, (count,), dtype=dtype, device=DEVICE)


def _one_by_one(sources: Sequence[torch.Tensor], destinations: Sequence[torch.Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)


def _copying(copy: Copy, sources: Sequence[torch.Tensor]) -> Run:
    destinations = [torch.zeros(s.shape, dtype=s.dtype, device=DEVICE) for s in sources]

    def run() -> list[torch.Tensor]:
        copy(sources, destinations)
        return destinations

    return run
