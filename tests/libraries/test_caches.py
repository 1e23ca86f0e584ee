"""Hugging Face's caches go in and out as they are."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from comparing import as_torch, close
from transformers.cache_utils import Cache, StaticLayer

from jaxtorch_prim import make_primitive, to_torch
from support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.5,
}
IDS = jnp.arange(3, 11)[None]


def language_model(name, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    return model, model(as_torch(IDS)).logits


def continued(f, cache, tokens, name="input_ids", **fixed):
    def step(cache, token):
        out = f(**{name: token[:, None]}, past_key_values=cache, **fixed)
        return out.past_key_values, out.logits[:, 0]

    return jax.lax.scan(step, cache, tokens.T)[1].swapaxes(0, 1)


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_a_call_continues_from_the_cache_of_the_last(name, options, jit):
    model, expected = language_model(name, **options)
    f = jit(make_primitive(model))
    out = f(input_ids=IDS[:, :7])
    for _ in range(2):
        close(f(IDS[:, 7:], past_key_values=out.past_key_values).logits, expected[:, 7:])
    assert to_torch(out.past_key_values).get_seq_length() == 7


def test_an_empty_cache_is_left_empty():
    model, expected = language_model("llama")
    f, cache = make_primitive(model), transformers.DynamicCache(config=model.config)
    out = f(IDS[:, :7], past_key_values=cache)
    close(f(IDS[:, 7:], past_key_values=out.past_key_values).logits, expected[:, 7:])
    assert cache.get_seq_length() == 0


def test_a_static_cache_is_a_loops_carry(any_backend):
    model, expected = language_model("llama")
    f = make_primitive(model, backend=any_backend)
    out = f(IDS[:, :5], past_key_values=transformers.StaticCache(model.config, max_cache_len=8))
    close(continued(f, out.past_key_values, IDS[:, 5:]), expected[:, 5:])


def test_a_static_cache_is_updated_in_place():
    model, _ = language_model("llama")
    f, cache = make_primitive(model), transformers.StaticCache(model.config, max_cache_len=37)
    cache = f(IDS, past_key_values=cache).past_key_values
    step = jax.jit(lambda c: f(IDS[:, :1], past_key_values=c).past_key_values, donate_argnums=0)
    assert not re.search(r"f32\[1,1,37,8\]\S* copy\(", step.lower(cache).compile().as_text())
    address = cache.layers[1].keys.unsafe_buffer_pointer()
    assert step(cache).layers[1].keys.unsafe_buffer_pointer() == address


def test_a_sliding_window_needs_layers_that_count_in_a_tensor():
    model, expected = language_model("mistral", sliding_window=4)
    f = make_primitive(model)
    out = f(IDS[:, :5], past_key_values=transformers.StaticCache(model.config, max_cache_len=8))
    with pytest.raises(TypeError, match=r"layers\[0\].cumulative_length_int=6"):
        continued(f, out.past_key_values, IDS[:, 5:])
    out = f(IDS[:, :5], past_key_values=Cache([StaticLayer(8) for _ in range(2)]))
    close(continued(f, out.past_key_values, IDS[:, 5:]), expected[:, 5:])


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=2)
    model = transformers.T5ForConditionalGeneration(config).to(DEVICE).eval()
    with torch.no_grad():
        expected = model(as_torch(IDS), decoder_input_ids=as_torch(IDS)).logits
    f = make_primitive(model)
    out = f(IDS, decoder_input_ids=IDS[:, :7])
    encoded = {"encoder_outputs": (out.encoder_last_hidden_state,)}
    last = f(decoder_input_ids=IDS[:, 7:], past_key_values=out.past_key_values, **encoded)
    close(last.logits, expected[:, 7:])
    caches = transformers.StaticCache(config, max_cache_len=8), transformers.DynamicCache()
    cache = transformers.EncoderDecoderCache(*caches)
    cache = f(IDS, decoder_input_ids=IDS[:, :5], past_key_values=cache).past_key_values
    close(continued(f, cache, IDS[:, 5:], "decoder_input_ids", **encoded), expected[:, 5:])
