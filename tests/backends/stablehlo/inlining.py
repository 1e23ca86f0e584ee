"""What the tests of backend="xla" share."""

import jax
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, tensor

CUSTOM_CALL = "@jaxtorch_prim_call"


def inlined(fn, **options):
    return make_primitive(fn, backend="xla", **options)


def lowered_for(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def in_torch(fn, *arrays):
    tensors = (tensor(array) for array in arrays)
    return fn(*(t.long() if t.dtype == torch.int32 else t for t in tensors))


def assert_inlines_to_torchs_answer(fn, *arrays, rtol=1e-5, atol=1e-6):
    """Through `jax.export`, which refuses any custom call of ours."""
    actual = jax.export.export(jax.jit(inlined(fn)))(*arrays).call(*arrays)
    assert_close(actual, in_torch(fn, *arrays), rtol, atol)
