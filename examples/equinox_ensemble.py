"""Trains an ensemble of torch modules with Equinox, all in one vectorised call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

from jaxtorch_prim.equinox import TorchModule


def make_net():
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    return net.to("cuda" if jax.default_backend() == "gpu" else "cpu")


@eqx.filter_vmap(in_axes=(eqx.if_array(0), None))
def predict(member, x):
    return member(x)


def train(nets, x, y, steps=200):
    ensemble, optimizer = TorchModule.stack(nets), optax.adam(2e-2)

    @eqx.filter_jit
    def step(ensemble, state):
        grads = eqx.filter_grad(lambda e: ((predict(e, x) - y) ** 2).mean((1, 2)).sum())(ensemble)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(ensemble, updates), state

    state = optimizer.init(eqx.filter(ensemble, eqx.is_inexact_array))
    for _ in range(steps):
        ensemble, state = step(ensemble, state)
    return ensemble


if __name__ == "__main__":
    torch.manual_seed(0)
    x = jnp.linspace(-2, 2, 32)[:, None]
    ensemble = train([make_net() for _ in range(5)], x, jnp.sin(2 * x))
    near, far = predict(ensemble, jnp.array([[1.0], [6.0]])).std(0)[:, 0]
    print(f"The members disagree by {near:.3f} among the data, and by {far:.3f} far from it.")
    print(f"Back in PyTorch: {len(ensemble.write_back())} trained modules.")
