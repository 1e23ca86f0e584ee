"""What the eager backend pays for copying its inputs: CPU time of a call that reads one element."""

import time

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim import make_primitive


def microseconds(backend, size, calls):
    f = jax.jit(make_primitive(lambda x: x[0] + 1, backend=backend))
    x, times = jnp.ones(size), []
    for _ in range(7):
        start = time.process_time()
        for _ in range(calls):
            f(x).block_until_ready()
        times.append((time.process_time() - start) / calls * 1e6)
    return min(times)


if __name__ == "__main__":
    # Otherwise the time would count torch's idle threads, which spin.
    torch.set_num_threads(1)
    for size, calls in ((16, 500), (1_000_000, 50), (10_000_000, 5)):
        costs = (f"{b} {microseconds(b, size, calls):,.0f} µs" for b in ("graph", "eager"))
        print(f"{4 * size:,} bytes:", ", ".join(costs))
