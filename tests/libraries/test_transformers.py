"""Small random language models whose rotary embeddings change with the input's length."""

import copy

import jax.numpy as jnp
import pytest
import torch
import transformers
from comparing import as_torch, assert_value_and_gradient, close

from jaxtorch_prim import make_primitive
from support import DEVICE

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def llama(**rope):
    rope = {"rope_type": "default", "rope_theta": 100.0} | rope
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=4, rope_parameters=rope)
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


def logits(model, ids):
    return model(ids, use_cache=False).logits


def tokens(length):
    return jnp.arange(3, 3 + length)[None]


def test_llama(any_backend):
    assert_value_and_gradient(llama(), logits, tokens(4), backend=any_backend)


def test_dynamic_rope_within_its_length_is_accepted():
    assert_value_and_gradient(llama(rope_type="dynamic", factor=2.0), logits, tokens(4))


def test_dynamic_rope_that_grows_is_refused_by_name():
    model = llama(rope_type="dynamic", factor=2.0)
    f = make_primitive(model, method=logits)
    with pytest.raises((RuntimeError, ValueError), match="max_seq_len_cached"):
        f.apply_stateful({}, f.buffers(), tokens(8))
    assert model.model.rotary_emb.max_seq_len_cached == 4


def test_longrope_needs_no_state():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    config = transformers.Phi3Config(
        **SIZES,
        max_position_embeddings=16,
        original_max_position_embeddings=4,
        rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors},
    )
    model = transformers.Phi3ForCausalLM(config).to(DEVICE).eval()
    twin, f = copy.deepcopy(model), make_primitive(model, method=logits)
    for length in (8, 3, 8):
        with torch.no_grad():
            close(f(tokens(length)), logits(twin, as_torch(tokens(length))))
