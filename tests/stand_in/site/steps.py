"""Runs a step on the stand-in, in JAX or in torch, and returns its journal."""

import jax
import torch

import journal
from jaxtorch_prim import make_primitive

# The last device, so that with two of them nothing can rely on device 0.
DEVICE = jax.devices()[-1]
GPU = torch.device("cuda", DEVICE.local_hardware_id)


def zeros(*shape, dtype="float32"):
    return jax.numpy.zeros(shape, dtype, device=DEVICE)


def key():
    return jax.device_put(jax.random.key(0), DEVICE)


def recorded(function, *args, warm_ups=3, flags=True, **kwargs):
    """Returns the journal of one call, once earlier calls have compiled and loaded everything."""
    with journal.flags_read_as(flags):
        for _ in range(warm_ups):
            jax.block_until_ready(function(*args, **kwargs))
        with journal.recording() as entries:
            jax.block_until_ready(function(*args, **kwargs))
    return entries


def _first(result):
    return result if hasattr(result, "shape") else result[0]


def torch_step(module, x):
    """Returns the journal of plain PyTorch's forward and backward pass on an array like `x`."""
    dtype = torch.int64 if x.dtype == "int32" else getattr(torch, x.dtype.name)
    tensor = torch.zeros(x.shape, dtype=dtype, device=GPU)

    def step():
        module.zero_grad()
        _first(module(tensor)).float().square().mean().backward()

    return recorded(step)


def jax_step(module, x, rng=None, backend="auto", flags=True):
    """Returns the journal of the same step, through `apply_stateful` and `value_and_grad`."""
    f = make_primitive(module, backend=backend)

    def loss(params, buffers, x, rng):
        result, buffers = f.apply_stateful(params, buffers, x, rng=rng)
        return (_first(result).astype("float32") ** 2).mean(), buffers

    state = jax.device_put((f.params(), f.buffers()), DEVICE)
    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    return recorded(step, *state, x, rng, flags=flags)
