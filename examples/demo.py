"""A small PyTorch transformer under JAX's transformations. Nothing is downloaded.

The model learns to reverse a sequence of digits. Each result is compared with plain PyTorch's.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn
from tqdm import trange

from jaxtorch_prim import make_primitive, to_torch

DIGITS, LENGTH, WIDTH = 10, 8, 32


class Reverser(nn.Module):
    """Ordinary PyTorch, which knows nothing of JAX."""

    def __init__(self):
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(
            WIDTH, nhead=4, dim_feedforward=64, dropout=0.0, activation="gelu", batch_first=True
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, tokens):
        return self.head(self.block(self.digits(tokens) + self.positions))


def sample(seed, size=32):
    return jnp.asarray(np.random.default_rng(seed).integers(DIGITS, size=(size, LENGTH)))


def loss(params, f, tokens):
    logits = f.apply(params, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean()


def torch_gradients(model, tokens, **options):
    """The gradients of the same loss, in PyTorch alone."""
    tokens = to_torch(tokens).long()
    value = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
    return torch.autograd.grad(value, list(model.parameters()), **options)


def compare(what, model, ours, theirs):
    """Stops the demo unless JAX's values by name equal PyTorch's, in the parameters' order."""
    ours = [to_torch(ours[name]) for name, _ in model.named_parameters()]
    torch.testing.assert_close(ours, list(theirs), rtol=1e-4, atol=1e-4)
    gap = max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))
    print(f"   {what} equal PyTorch's (largest difference {gap:.1e})")


def train(f, steps):
    optimizer = optax.adam(1e-2)

    @jax.jit
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, f, tokens)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params = f.params()
    state = optimizer.init(params)
    for seed in (progress := trange(steps, desc="   training")):
        params, state, value = step(params, state, sample(seed))
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)
    return params


def show_gradients(model, f, tokens):
    grads = jax.jit(jax.grad(loss), static_argnums=1)(f.params(), f, tokens)
    compare("gradients", model, grads, torch_gradients(model, tokens))


def show_vmap(model, f, tokens):
    params = f.params()
    per_example = jax.jit(jax.vmap(lambda row: jax.grad(loss)(params, f, row[None])))(tokens)
    rows = [torch_gradients(model, row[None]) for row in tokens]
    stacked = [torch.stack(grads) for grads in zip(*rows, strict=True)]
    compare(f"{len(tokens)} per-example gradients", model, per_example, stacked)


def show_hessian_vector_product(model, f, tokens):
    @jax.jit
    def product(params, vector):
        return jax.jvp(lambda p: jax.grad(loss)(p, f, tokens), (params,), (vector,))[1]

    ours = product(f.params(), f.params())
    # PyTorch's fused attention has no second derivative, so its side needs the math kernel.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        grads = torch_gradients(model, tokens, create_graph=True)
    weights = list(model.parameters())
    theirs = torch.autograd.grad(grads, weights, [w.detach() for w in weights])
    compare("Hessian-vector products", model, ours, theirs)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args(argv).steps

    torch.manual_seed(0)
    model = Reverser().to("cuda" if jax.default_backend() == "gpu" else "cpu")
    f = make_primitive(model)
    tokens = sample(seed=steps, size=8)  # No training step uses this seed.

    print("1. jax.grad")
    show_gradients(model, f, tokens)
    print("2. jax.vmap of jax.grad")
    show_vmap(model, f, tokens)
    print("3. jax.jvp of jax.grad")
    show_hessian_vector_product(model, f, tokens)

    print("4. optax under jax.jit, then the weights go back into the module", flush=True)
    f.load(train(f, steps))
    answers = model(to_torch(tokens).long()).argmax(-1).cpu().numpy()
    print(f"   PyTorch now maps {tokens[0]} to {answers[0]}")
    print(f"   accuracy on new sequences: {np.mean(answers == tokens[:, ::-1]):.0%}")

    print("5. What XLA compiles\n")
    print(jax.jit(f).lower(tokens).as_text())


if __name__ == "__main__":
    main()
