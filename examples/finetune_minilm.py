"""Fine-tunes Hugging Face's all-MiniLM-L6-v2, unedited, with optax under jit.

Each question is pulled towards its answer and away from the other answers in the batch. The
model is downloaded on the first run (90 MB).
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

from jaxtorch_prim import make_primitive

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEMPERATURE = 0.05
PAIRS = [
    ("Why is my first step so slow?", "The function is traced and compiled once."),
    ("Why is every step slow?", "A shape changes between calls, so it is compiled again."),
    ("My loss is not a number.", "Lower the learning rate or clip the gradients."),
    ("My loss stays where it started.", "The updates are never applied to the parameters."),
    ("The device ran out of memory.", "Use a smaller batch, or recompute activations."),
    ("Every dropout mask is the same.", "Split the key before each use."),
    ("Why does print show no values?", "It runs while tracing, before there is any data."),
    ("Two runs give different results.", "Fix the seed."),
]


def tokenize(pairs):
    """Questions then answers, padded to one length, with the mask that marks the padding."""
    questions, answers = zip(*pairs, strict=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return dict(tokenizer([*questions, *answers], padding=True, return_tensors="np"))


def contrastive_loss(params, encoder, batch):
    hidden = encoder.apply(params, **batch).last_hidden_state
    pooled = (hidden * batch["attention_mask"][..., None]).sum(axis=1)
    questions, answers = jnp.split(pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True), 2)
    scores = questions @ answers.T / TEMPERATURE
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores))).mean()


def finetune(model, batch, optimizer, steps):
    """Trains `model`, which holds the new weights afterwards. Returns each step's loss."""
    encoder = make_primitive(model)

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(contrastive_loss)(params, encoder, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = encoder.params()
    state = optimizer.init(params)
    losses = []
    for _ in (progress := trange(steps, desc="fine-tuning")):
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    encoder.load(params)
    return losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", metavar="FOLDER", help="where to save the fine-tuned model")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    model = AutoModel.from_pretrained(MODEL)
    model.to("cuda" if jax.default_backend() == "gpu" else "cpu")
    losses = finetune(model, tokenize(PAIRS), optax.adamw(2e-5), args.steps)
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
