"""Compares a wrapped library model with the same model in plain PyTorch."""

import copy

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, tensor


def close(found, expected):
    assert_close(found, expected, 1e-3, 1e-4)


def as_torch(array):
    return tensor(array).long() if array.dtype == jnp.int32 else tensor(array)


def assert_value_and_gradient(module, method, *args, backend="auto"):
    """Also checks that the module itself still gives what it did."""
    twin = copy.deepcopy(module.to(DEVICE))
    f = make_primitive(module, method=method, backend=backend)
    trained = {name: p for name, p in twin.named_parameters() if p.requires_grad}
    y = method(twin, *map(as_torch, args))
    gradients = torch.autograd.grad(y.sin().mean(), [*trained.values()], materialize_grads=True)

    def loss(params):
        y = f.apply(params, *args)
        return jnp.sin(y).mean(), y

    params = {name: value for name, value in f.params().items() if name in trained}
    found = jax.jit(jax.grad(loss, has_aux=True))(params)
    close(found, (dict(zip(trained, gradients, strict=True)), y))
    close(method(module, *map(as_torch, args)), y)
