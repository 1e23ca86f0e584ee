"""Which JAX transformations the calling code is inside."""

from jax._src import core
from jax._src.interpreters import batching


def is_under_vmap() -> bool:
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, batching.BatchTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
