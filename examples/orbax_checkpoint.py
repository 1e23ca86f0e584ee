"""Saves weights that were trained in JAX with Orbax, and restores them into a new torch module."""

import tempfile
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from torch import nn

from jaxtorch_prim import make_primitive


def make_net():
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    return net.to("cuda" if jax.default_backend() == "gpu" else "cpu")


def train(net, x, steps, rate=0.1):
    f = make_primitive(net)

    def loss(params, buffers):
        y, buffers = f.apply_stateful(params, buffers, x)
        return (y**2).mean(), buffers

    @jax.jit
    def step(params, buffers):
        grads, buffers = jax.grad(loss, has_aux=True)(params, buffers)
        return jax.tree.map(lambda p, g: p - rate * g, params, grads), buffers

    params, buffers = f.params(), f.buffers()
    for _ in range(steps):
        params, buffers = step(params, buffers)
    return {"params": params, "buffers": buffers}


def save(path, weights):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, weights)


def restore(path, net):
    """Loads the checkpoint into `net`, whose own weights say what to expect."""
    f = make_primitive(net)
    with ocp.StandardCheckpointer() as checkpointer:
        weights = checkpointer.restore(path, {"params": f.params(), "buffers": f.buffers()})
    f.load(weights["params"], weights["buffers"])
    return net


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint"
        save(path, train(make_net(), jax.random.normal(jax.random.key(0), (16, 3)), steps=5))
        net = restore(path, make_net())
    print(f"The new torch module has seen {net[1].num_batches_tracked} batches.")
