"""A user's Triton kernel fills its own attributes as it compiles, which is no Python state."""

import jax
import torch
import triton
import triton.language as tl

import journal
from jaxtorch_prim import make_primitive
from steps import zeros


@triton.jit
def total_kernel(x, out, BLOCK: tl.constexpr):
    tl.atomic_add(out, tl.sum(tl.load(x + tl.arange(0, BLOCK))))


def total(x):
    out = torch.zeros(1, device=x.device)
    total_kernel[(1,)](x, out, BLOCK=len(x))
    return out


def test_it_is_launched_once_to_find_each_shape_and_once_for_each_call():
    f = jax.jit(make_primitive(total))
    for size in 16, 32:
        with journal.recording() as tracing:
            compiled = f.lower(zeros(size)).compile()
        with journal.recording() as running:
            compiled(zeros(size)).block_until_ready()
        assert (tracing.launches("total_kernel"), running.launches("total_kernel")) == (1, 1)
