"""One pass over an array, so that any copy that a bridge makes shows."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import peers
from bench.case import DEVICE, OURS, Case, Run, as_array, compiled
from bench.peers import Function
from jaxtorch_prim import make_primitive

CURVE = "torch.clone"
SIZES = {"1 KB": 1 << 10, "64 KB": 1 << 16, "1 MB": 1 << 20, "16 MB": 1 << 24, "256 MB": 1 << 28}


def cases(quick: bool) -> Iterator[Case]:
    for label, size in list(SIZES.items())[: 2 if quick else None]:
        yield _case(label, size)


def _case(label: str, size: int) -> Case:
    x = torch.randn(size // 4, device=DEVICE)
    array = as_array(x)

    def peer(bridge: Function) -> Run:
        return compiled(bridge(torch.clone, x), array)

    return Case(
        f"{CURVE}, {label}",
        {
            "memcpy into a reused buffer": lambda: partial(torch.empty_like(x).copy_, x),
            "plain PyTorch": lambda: x.clone,
            OURS: lambda: compiled(make_primitive(torch.clone), array),
            **{name: partial(peer, bridge) for name, bridge in peers.ALL.items()},
        },
        tolerance=0,
        point=(CURVE, "bytes", size),
        is_apart=size >= SIZES["1 MB"],
    )
