"""Greedy text generation with an unedited distilgpt2, as one lax.scan with a key-value cache.

A scan's carry cannot grow. So JAX keeps the cache at its full length, the attention mask hides
the slots that are still empty, and the model returns only the keys and values of the new tokens.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from jaxtorch_prim import make_primitive

MODEL = "distilbert/distilgpt2"


def decode(model, tokens, mask, past=()):
    """The logits after `tokens`, and their keys and values. `mask` covers `past`, then `tokens`."""
    cache, count = DynamicCache(), tokens.shape[1]
    for layer, (keys, values) in enumerate(past):
        cache.update(keys, values, layer)
    positions = torch.clamp(mask.cumsum(1)[:, -count:] - 1, min=0)
    logits = model(tokens, cache, attention_mask=mask, position_ids=positions).logits
    new = [(layer.keys[:, :, -count:], layer.values[:, :, -count:]) for layer in cache.layers]
    return logits[:, -1], new


@functools.partial(jax.jit, static_argnames=("f", "steps"))
def generate(f, prompts, mask, steps):
    """The next `steps` tokens of prompts that are padded on the left."""
    logits, past = f(prompts, mask)
    past = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, steps - 1), (0, 0))), past)
    mask = jnp.pad(mask, ((0, 0), (0, steps - 1)))

    def step(carry, slot):
        token, mask, past = carry
        logits, new = f(token[:, None], jnp.pad(mask, ((0, 0), (0, 1)), constant_values=1), past)
        past = jax.tree.map(lambda old, new: old.at[:, :, slot].set(new[:, :, 0]), past, new)
        return (logits.argmax(-1), mask.at[:, slot].set(1), past), token

    slots = prompts.shape[1] + jnp.arange(steps - 1)
    (last, _, _), tokens = jax.lax.scan(step, (logits.argmax(-1), mask, past), slots)
    return jnp.column_stack([tokens.T, last])


def load():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    return tokenizer, model.to("cuda" if jax.default_backend() == "gpu" else "cpu")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The best way to learn a language is"])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    tokenizer, model = load()
    batch = tokenizer(args.prompts, padding=True, return_tensors="np")
    f = make_primitive(model, method=decode)
    tokens = generate(f, batch["input_ids"], batch["attention_mask"], args.steps)
    for prompt, text in zip(args.prompts, tokenizer.batch_decode(tokens.tolist()), strict=True):
        print(repr(prompt + text))
