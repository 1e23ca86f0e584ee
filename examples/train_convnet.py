"""Trains a PyTorch conv net, with BatchNorm and dropout, by optax under jax.jit.

The task is made up on the spot: tell which way the stripes in a noisy image run.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn
from tqdm import trange

from jaxtorch_prim import make_primitive, to_torch

DIRECTIONS, SIZE = 4, 12


def make_net():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 16, 3, stride=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(16, DIRECTIONS),
    )


def make_batch(key, count):
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.randint(label_key, (count,), 0, DIRECTIONS)
    angles = (labels * jnp.pi / DIRECTIONS).reshape(count, 1, 1, 1)
    rows, columns = jnp.mgrid[:SIZE, :SIZE]
    stripes = jnp.sin(1.5 * (rows * jnp.cos(angles) + columns * jnp.sin(angles)))
    return stripes + jax.random.normal(noise_key, stripes.shape), labels


def main(steps=100):
    """Returns the trained torch module's accuracy on new images."""
    torch.manual_seed(0)
    net = make_net().to("cuda" if jax.default_backend() == "gpu" else "cpu")
    f, optimizer = make_primitive(net), optax.adam(1e-2)

    def loss(params, buffers, key):
        data_key, dropout_key = jax.random.split(key)
        images, labels = make_batch(data_key, 32)
        logits, buffers = f.train().apply_stateful(params, buffers, images, rng=dropout_key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), buffers

    @jax.jit
    def step(params, buffers, state, key):
        (value, buffers), grads = jax.value_and_grad(loss, has_aux=True)(params, buffers, key)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), buffers, state, value

    params, buffers = f.params(), f.buffers()
    state = optimizer.init(params)
    for number in (bar := trange(steps)):
        params, buffers, state, value = step(params, buffers, state, jax.random.key(number))
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)

    # From here on it is plain PyTorch again.
    f.load(params, buffers)
    images, labels = to_torch(jax.jit(make_batch, static_argnums=1)(jax.random.key(steps), 512))
    accuracy = (net.eval()(images).argmax(1) == labels).float().mean().item()
    print(f"Accuracy in PyTorch after {net[1].num_batches_tracked} steps in JAX: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    main(parser.parse_args().steps)
