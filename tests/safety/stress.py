"""Many calls, many wrappers and many threads. Fails on a wrong result, or on growing memory."""

import argparse
import ctypes
import gc
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tqdm import tqdm

from jaxtorch_prim import make_primitive

CALLS, ROUNDS, THREADED_CALLS, THREADS = 1_000_000, 2_000, 8_000, 8
GROWTH_LIMIT_MB = 20
WARM_UP = 0.1
BACKENDS = ("eager", "graph")
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


class InjectedError(Exception):
    pass


@torch.library.custom_op("stress::fail_if_negative", mutates_args=())
def fail_if_negative(x: torch.Tensor) -> torch.Tensor:
    if x[0] < 0:
        raise InjectedError(f"ticket {-x[0]:.0f}.")
    return x.clone()


fail_if_negative.register_fake(torch.empty_like)


class Fragile(torch.nn.Linear):
    def forward(self, x):
        return super().forward(fail_if_negative(x))


def calls():
    """Counts by ones, in compiled loops and by direct calls, a quarter of them eagerly."""
    wrappers = [make_primitive(lambda x: x.add_(1), backend=backend) for backend in BACKENDS]
    loops = [
        jax.jit(lambda x, n, f=f: jax.lax.fori_loop(0, n, lambda _, x: f(x), x)) for f in wrappers
    ]
    start = jnp.arange(16.0)

    def run(count):
        shares = count // 4, count - count // 4
        for f, loop, share in zip(wrappers, loops, shares, strict=True):
            x = loop(start, share - share // 20)
            for _ in range(share // 20):
                x = f(x)
            np.testing.assert_array_equal(x, np.arange(16) + share)

    return run


def rounds():
    """Each module has 256 kB of weights, so a hundred that were kept would pass the limit."""
    x = np.ones(256, np.float32)

    def run(count):
        for i in range(count):
            module = torch.nn.Linear(256, 256, device=DEVICE)
            f = make_primitive(module, backend=BACKENDS[i % 2])
            result = (jax.jit(f) if i % 4 < 2 else f)(x)
            expected = module(torch.ones(256, device=DEVICE)).detach().cpu()
            np.testing.assert_allclose(result, expected, atol=1e-5)

    return run


def threads():
    """One module, other weights in every call, and one call in ten made to raise."""
    module = Fragile(4, 4, bias=False, device=DEVICE)
    wrappers = [make_primitive(module, backend=backend).apply for backend in BACKENDS]
    callers = [*wrappers, *map(jax.jit, wrappers)]
    before = module.weight.detach().clone()
    pool, seeds = ThreadPoolExecutor(THREADS), random.Random(0)

    def work(seed, count):
        draw = random.Random(seed)
        for _ in range(count):
            ticket, injected = draw.randrange(1, 100_000), draw.random() < 0.1
            params = {"weight": np.eye(4, dtype=np.float32) * (ticket % 7)}
            x = np.full(4, -ticket if injected else ticket, np.float32)
            try:
                result = np.asarray(draw.choice(callers)(params, x))
            except (InjectedError, RuntimeError, ValueError) as error:
                text = f"{type(error).__name__}: {error}"
                if not injected or f"InjectedError: ticket {ticket}." not in text:
                    raise
            else:
                assert not injected, "an exception was lost"
                np.testing.assert_array_equal(result, x * (ticket % 7))

    def run(count):
        for job in [pool.submit(work, seeds.random(), count // THREADS) for _ in range(THREADS)]:
            job.result()
        assert torch.equal(module.weight, before)

    return run


def resident_mb(trim=True):
    """`trim` first gives back what is free, so that only memory in use counts."""
    if trim:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def measure(phase, total, batch):
    run, batches = phase(), max(1, round(total / batch))
    for _ in range(max(1, round(batches * WARM_UP))):
        run(batch)
    before, start = resident_mb(), time.monotonic()
    with tqdm(total=batches * batch, desc=phase.__name__, leave=False, disable=None) as bar:
        for _ in range(batches):
            run(batch)
            bar.update(batch)
    seconds, growth = time.monotonic() - start, resident_mb() - before
    print(f"{phase.__name__}: {batches * batch:,} right, {growth:+.1f} MB, {seconds:.0f} s")
    return growth


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="fraction of the full run")
    scale = parser.parse_args(argv).scale
    phases = (calls, CALLS, 2_000), (rounds, ROUNDS, 20), (threads, THREADED_CALLS, 160)
    growth = sum(max(0, measure(phase, total * scale, batch)) for phase, total, batch in phases)
    if growth >= GROWTH_LIMIT_MB:
        sys.exit(f"Memory grew by {growth:.1f} MB, and the limit is {GROWTH_LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
