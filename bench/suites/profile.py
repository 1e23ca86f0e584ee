"""Looks in a CUDA profile for what a call must never do."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

import jax
import torch
from torch import nn

from bench.case import DEVICE, Check, as_array, compiled
from jaxtorch_prim import make_primitive

CALLS = 50
FORBIDDEN = {
    "host copies": r"Memcpy (HtoD|DtoH)",
    "device synchronisations": r"cudaDeviceSynchronize|cuCtxSynchronize",
    "stream synchronisations": r"cu(da)?(Stream|Event)Synchronize",
}


def cases(quick: bool) -> Iterator[Check]:
    for backend in ("graph", "eager"):
        yield Check(f"Profile of {CALLS} calls, {backend} backend", partial(_count, backend))


def added_events(few: Iterable[str], many: Iterable[str]) -> dict[str, int]:
    """The profiler and the final wait synchronise too, so only what grows with calls counts."""
    few, many = list(few), list(many)
    if len(many) < len(few) + CALLS:
        raise RuntimeError("The profile shows no work on the device. Is CUPTI usable here?")

    def matches(pattern: str, names: list[str]) -> int:
        return sum(bool(re.search(pattern, name)) for name in names)

    return {kind: max(0, matches(p, many) - matches(p, few)) for kind, p in FORBIDDEN.items()}


def _count(backend: str) -> dict[str, int]:
    f = make_primitive(nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(DEVICE), backend=backend)
    start = as_array(torch.randn(8, 64))

    def event_names(calls: int) -> list[str]:
        # Unrolled: XLA itself may read a loop's condition on the host.
        def chain(x: jax.Array) -> jax.Array:
            for _ in range(calls):
                x = f(x)
            return x

        run = compiled(chain, start)
        run()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
        return [event.name for event in profile.events() or ()]

    return added_events(event_names(1), event_names(1 + CALLS))
