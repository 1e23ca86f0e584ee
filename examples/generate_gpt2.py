"""Samples text from an unedited distilgpt2, in a lax.while_loop that carries the model's cache."""

import argparse
import functools

import jax
import jax.numpy as jnp
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

from jaxtorch_prim import make_primitive

MODEL = "distilbert/distilgpt2"


@functools.partial(jax.jit, static_argnames=("model", "steps"))
def generate(model, prompts, mask, key, *, steps, temperature, end):
    """Continues prompts that are padded on the left. A row that has ended is filled with `end`."""
    f, (rows, start) = make_primitive(model), prompts.shape
    # The causal mask hides the cache's empty slots.
    mask = jnp.pad(mask, ((0, 0), (0, steps)), constant_values=1)
    positions = jnp.maximum(mask.cumsum(1) - 1, 0)

    def sample(step, ids, cache):
        places = jax.lax.dynamic_slice_in_dim(
            positions, start + step - ids.shape[1], ids.shape[1], 1
        )
        out = f(ids, past_key_values=cache, attention_mask=mask, position_ids=places)
        logits = out.logits[:, -1] / temperature
        return jax.random.categorical(jax.random.fold_in(key, step), logits), out.past_key_values

    def goes_on(carry):
        step, tokens, _ = carry
        return (step < steps) & (tokens[:, step - 1] != end).any()

    def advance(carry):
        step, tokens, cache = carry
        last = tokens[:, step - 1]
        token, cache = sample(step, last[:, None], cache)
        return step + 1, tokens.at[:, step].set(jnp.where(last == end, end, token)), cache

    token, cache = sample(0, prompts, StaticCache(model.config, max_cache_len=start + steps))
    tokens = jnp.full((rows, steps), end).at[:, 0].set(token)
    return jax.lax.while_loop(goes_on, advance, (1, tokens, cache))[1]


def load():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    return tokenizer, model.to("cuda" if jax.default_backend() == "gpu" else "cpu")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The best way to learn a language is"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tokenizer, model = load()
    batch = tokenizer(args.prompts, padding=True, return_tensors="np")
    tokens = generate(
        model,
        batch["input_ids"],
        batch["attention_mask"],
        jax.random.key(args.seed),
        steps=args.steps,
        temperature=args.temperature,
        end=tokenizer.eos_token_id,
    )
    texts = tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
    for prompt, text in zip(args.prompts, texts, strict=True):
        print(repr(prompt + text))
