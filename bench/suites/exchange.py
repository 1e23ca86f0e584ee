"""Handing arrays from one framework to the other, and a JAX function inside torch's autograd."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bench.case import DEVICE, OURS, Case, Run, Target, as_array
from bench.peers import Function
from jaxtorch_prim import make_torch_function, to_jax, to_torch

NUMPY, DLPACK = "copy through NumPy", "plain DLPack"
SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "64 MB": 64 << 20}


def _to_torch_by_numpy(array: jax.Array) -> torch.Tensor:
    if DEVICE.type == "cuda":
        # np.asarray would keep its host copy on the array, and make every later run free.
        return torch.tensor(np.asarray(jax.device_put(array, jax.devices("cpu")[0])), device=DEVICE)
    return torch.tensor(np.asarray(array))


def _to_jax_by_numpy(tensor: torch.Tensor) -> jax.Array:
    # On CPU, device_put shares an aligned array's memory, even with may_alias=False.
    return jax.device_put(tensor.to("cpu", copy=True).numpy())


TO_TORCH: dict[str, Function] = {
    NUMPY: _to_torch_by_numpy,
    OURS: to_torch,
    DLPACK: torch.from_dlpack,
}
TO_JAX: dict[str, Function] = {
    NUMPY: _to_jax_by_numpy,
    OURS: to_jax,
    DLPACK: jax.dlpack.from_dlpack,
}


def cases(quick: bool) -> Iterator[Case]:
    labels = list(SIZES)[: 2 if quick else None]
    for title, build in (("to_torch", _array_to_torch), ("to_jax", _tensor_to_jax)):
        for label in labels:
            # Sharing memory takes the same time at any size.
            flat = Target(OURS, 0.5, case=f"{title}, {labels[0]}")
            yield Case(
                f"{title}, {label}",
                _contenders(build, label),
                targets=(flat,) if label == labels[-1] else (),
                tolerance=0,
            )
    for label in labels[:2]:
        name = f"make_torch_function of sin, forward and backward, {label}"
        yield Case(name, _contenders(_gradient, label))


def _contenders(build: Function, label: str) -> dict[str, Any]:
    tensor = torch.randn(SIZES[label] // 4, device=DEVICE)
    return {way: partial(build, way, tensor) for way in TO_TORCH}


def _array_to_torch(way: str, tensor: torch.Tensor) -> Run:
    return partial(TO_TORCH[way], as_array(tensor))


def _tensor_to_jax(way: str, tensor: torch.Tensor) -> Run:
    convert = TO_JAX[way]
    return lambda: convert(tensor).block_until_ready()


def _gradient(way: str, tensor: torch.Tensor) -> Run:
    function = make_torch_function(jnp.sin) if way == OURS else _by_hand(TO_JAX[way], TO_TORCH[way])
    x, cotangent = tensor.clone().requires_grad_(), torch.ones_like(tensor)

    def run() -> Any:
        y = function(x)
        return y, torch.autograd.grad(y, x, cotangent)

    return run


def _by_hand(into_jax: Function, into_torch: Function) -> Function:
    """The first-order autograd.Function that one would otherwise write."""
    forward = jax.jit(partial(jax.vjp, jnp.sin))
    backward = jax.jit(lambda pullback, cotangent: pullback(cotangent)[0])

    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            y, context.pullback = forward(into_jax(x.detach()))
            return into_torch(y)

        @staticmethod
        def backward(context: Any, cotangent: torch.Tensor) -> torch.Tensor:
            return into_torch(backward(context.pullback, into_jax(cotangent)))

    return Sin.apply
