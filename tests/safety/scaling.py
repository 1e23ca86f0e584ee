"""CPU time and memory to trace and lower a call, as leaves and layers grow."""

import argparse
import functools
import gc
import sys
import time
import tracemalloc

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim import make_primitive

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
# Quadratic growth would make each unit ten times as dear from one size to the next.
WORST_RATIO = 2.5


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


def seconds(*job):
    gc.collect()
    start = time.process_time()
    lower(*job)
    return time.process_time() - start


def megabytes(*job):
    """The peak of Python's heap, which is where traces live. Counting it slows the run."""
    tracemalloc.start()
    lower(*job)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["graph", "eager"], default="graph")
    parser.add_argument("--leaves", type=int, nargs="*", default=[100, 1_000, 10_000])
    parser.add_argument("--layers", type=int, nargs="*", default=[12, 120])
    parser.add_argument("--no-memory", action="store_true", help="measure time only")
    options, faults = parser.parse_args(), []
    measures = [seconds] if options.no_memory else [seconds, megabytes]
    for model, sizes in ((leaves, options.leaves), (layers, options.layers)):
        for differentiate in (False, True):
            lower(*model(2, options.backend), differentiate)
            previous = {}
            for size in sizes:
                row = f"{size} {model.__name__}, {'gradient' if differentiate else 'forward'}"
                costs = {m: m(*model(size, options.backend), differentiate) for m in measures}
                print(
                    row, *(f"{c:.2f} {m.__name__}" for m, c in costs.items()), sep=", ", flush=True
                )
                if any(costs[m] / size > WORST_RATIO * unit for m, unit in previous.items()):
                    faults.append(row)
                previous = {m: cost / size for m, cost in costs.items()}
    if faults:
        sys.exit(f"Worse than linear at: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
