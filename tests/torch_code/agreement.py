"""Compares a wrapped module with the same module in plain PyTorch."""

import copy

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def assert_agrees(module, x, backend, *, method=None, traces=True, forward_mode=True, twin=None):
    """In value, buffers and gradients; then row by row under vmap, and along one direction."""
    module = module.to(DEVICE)
    twin = copy.deepcopy(module) if twin is None else twin.to(DEVICE)
    backend = "auto" if backend == "graph" and not traces else backend
    f = make_primitive(module, method=method, backend=backend)
    params, buffers = f.params(), f.buffers()

    leaf = tensor(x, requires_grad=True)
    y = twin(leaf.clone()) if method is None else method(twin, leaf.clone())
    weights = normal(*y.shape, seed=9)
    (y * tensor(weights)).sum().backward()
    grads = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in twin.named_parameters()
    }

    def loss(params, x):
        y, new_buffers = f.apply_stateful(params, buffers, x)
        return (y * weights).sum(), (y, new_buffers)

    def check(found, expected):
        assert_close(found, expected, 1e-4, 1e-5)

    step = jax.grad(loss, (0, 1), has_aux=True)
    check(jax.jit(step)(params, x), ((grads, leaf.grad), (y, dict(twin.named_buffers()))))
    rows = jnp.stack([x, 0.5 * x[::-1]])
    loop = jax.tree.map(lambda *a: jnp.stack(a), *(step(params, row) for row in rows))
    check(jax.jit(jax.vmap(step, (None, 0)))(params, rows), loop)
    if forward_mode:
        direction = normal(*x.shape, seed=8)
        slope = jax.jvp(lambda x: loss(params, x)[0], (x,), (direction,))[1]
        check(slope, (leaf.grad * tensor(direction)).sum())
