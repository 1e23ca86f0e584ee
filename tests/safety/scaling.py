"""CPU time and memory to trace and lower a call, as leaves and layers grow."""

import argparse
import functools
import math
import sys
import time

import jax
import jax.numpy as jnp
import torch
from stress import resident_mb

from jaxtorch_prim import make_primitive

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
# Quadratic growth would make each unit ten times as dear from one size to the next.
WORST_RATIO = 2.5
# A small trace fits in memory that Python already holds.
NOISE_MB = 10


def leaves(count, backend):
    f = make_primitive(lambda xs: torch.stack([x.sin() for x in xs]), backend=backend)
    return f, ([jax.ShapeDtypeStruct((4,), jnp.float32)] * count,)


def layers(count, backend):
    block = functools.partial(torch.nn.TransformerEncoderLayer, 16, 2, 32, 0.0, device=DEVICE)
    f = make_primitive(torch.nn.Sequential(*(block() for _ in range(count))), backend=backend)
    return f.apply, (f.params(), jnp.ones((4, 2, 16)))


def lower(f, arguments, differentiate):
    function = jax.grad(lambda *args: f(*args).sum()) if differentiate else f
    return jax.jit(function).lower(*arguments)


def cost(*job):
    """CPU seconds, and the megabytes that the process has to take for the trace."""
    memory, start = resident_mb(), time.process_time()
    _alive = lower(*job)
    return time.process_time() - start, resident_mb(trim=False) - memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["graph", "eager"], default="graph")
    parser.add_argument("--leaves", type=int, nargs="*", default=[100, 1_000, 10_000])
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 120])
    options, faults = parser.parse_args(), []
    for model, sizes in ((leaves, options.leaves), (layers, options.layers)):
        for differentiate in (False, True):
            lower(*model(2, options.backend), differentiate)
            allowed = math.inf, math.inf
            for size in sizes:
                row = f"{size} {model.__name__}, {'gradient' if differentiate else 'forward'}"
                seconds, megabytes = cost(*model(size, options.backend), differentiate)
                print(f"{row}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)
                if seconds / size > allowed[0] or megabytes / size > allowed[1]:
                    faults.append(row)
                allowed = (
                    WORST_RATIO * seconds / size,
                    WORST_RATIO * max(megabytes, NOISE_MB) / size,
                )
    if faults:
        sys.exit(f"Worse than linear at: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
