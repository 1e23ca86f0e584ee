"""Gives an unedited Hugging Face model a blockwise attention that is written in JAX."""

import jax
import jax.numpy as jnp
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from jaxtorch_prim import make_primitive, make_torch_function

MODEL, BLOCK = "distilbert/distilgpt2", 4


@make_torch_function
def blockwise(queries, keys, values):
    """Causal attention on (batch, head, token, feature), one block of keys at a time."""
    length = keys.shape[2]

    def blocks(x):
        x = jnp.repeat(x, queries.shape[1] // x.shape[1], 1)
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -length % BLOCK), (0, 0)))
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, BLOCK, x.shape[3]), 2, 0)

    @jax.checkpoint
    def add(carry, block):
        (largest, total, result), (start, keys, values) = carry, block
        is_visible = start + jnp.arange(BLOCK) <= jnp.arange(length)[:, None]
        scores = jnp.where(is_visible, queries @ keys.mT, -jnp.inf)
        new = jnp.maximum(largest, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new), jnp.exp(largest - new)
        total = decay * total + weights.sum(-1, keepdims=True)
        return (new, total, decay * result + weights @ values), None

    zeros = jnp.zeros_like(queries[..., :1])
    first = zeros + jnp.finfo(zeros.dtype).min, zeros, jnp.zeros_like(queries)
    rows = jnp.arange(0, length, BLOCK), blocks(keys), blocks(values)
    (_, total, result), _ = jax.lax.scan(add, first, rows)
    return result / total


def attention(module, queries, keys, values, mask, scaling=None, **_):
    """For whole sequences without padding or dropout."""
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    return blockwise(queries * scale, keys, values).transpose(1, 2), None


AttentionInterface.register("jax_blockwise", attention)

if __name__ == "__main__":
    text = "The best way to learn a language is to speak it."
    ids = AutoTokenizer.from_pretrained(MODEL)([text], return_tensors="np").input_ids
    for name in "sdpa", "jax_blockwise":
        f = make_primitive(AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=name))
        step = jax.value_and_grad(lambda params, f=f: f.apply(params, ids, labels=ids).loss)
        loss, gradients = jax.jit(step)(f.params())
        norm = sum((gradient**2).sum() for gradient in gradients.values()) ** 0.5
        print(f"{name}: loss {loss:.4f}, norm of the gradient {norm:.4f}")
