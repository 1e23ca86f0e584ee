"""Trains a Flax NNX model whose body is a torch module, with BatchNorm and dropout."""

import jax
import jax.numpy as jnp
import optax
import torch
from flax import nnx
from torch import nn

from jaxtorch_prim.nnx import TorchModule


class Classifier(nnx.Module):
    def __init__(self, body, rngs):
        self.body = TorchModule(body, rngs=rngs)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x))


def make_data(seed, count):
    """Points in the plane, labelled by whether they lie in the unit disc."""
    points = jax.random.normal(jax.random.key(seed), (count, 2))
    return points, (jnp.linalg.norm(points, axis=1) < 1).astype(int)


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def train(steps=150):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    model = Classifier(body.to("cuda" if jax.default_backend() == "gpu" else "cpu"), nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(2e-2), wrt=nnx.Param)
    for step in range(steps):
        train_step(model, optimizer, *make_data(step, 64))
    model.eval()
    return model


if __name__ == "__main__":
    model, (x, labels) = train(), make_data(-1, 1000)
    print(f"Accuracy: {(model(x).argmax(1) == labels).mean():.1%}")
    print(f"The trained body, back in PyTorch: {model.body.write_back()}")
