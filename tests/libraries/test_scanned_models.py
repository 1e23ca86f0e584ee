"""Unedited models with `scan_layers=`."""

import runpy
from pathlib import Path

import diffusers
import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from architectures import DIT, tiny
from comparing import as_torch, close

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, normal

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
MORE = {"intermediate_size": 16, "num_key_value_heads": 1}
IDS = jnp.arange(3, 13).reshape(2, 5)
MASK = jnp.ones_like(IDS).at[0, -2:].set(0)


def model_of(name, head=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES, **options)
    return head.from_config(config).to(DEVICE).eval()


def check_gradients(model, paths, backend="auto", mask=MASK, attention=None):
    batch = {"input_ids": IDS, "attention_mask": mask, "labels": IDS}
    expected = model(**jax.tree.map(as_torch, batch), use_cache=False).loss
    expected.backward()
    if attention:
        model.set_attn_implementation(attention)
    f = make_primitive(model, scan_layers=paths, backend=backend)
    step = jax.value_and_grad(lambda p: f.apply(p, **batch, use_cache=False).loss)
    loss, gradients = jax.jit(step)(f.params())
    close(loss, expected)
    f.load(gradients)
    found, wanted = zip(*((p.flatten(), p.grad.flatten()) for p in model.parameters()), strict=True)
    close(torch.cat(found).detach().cpu().numpy(), torch.cat(wanted))


def test_llama(any_backend):
    check_gradients(model_of("llama", **MORE), "model.layers", any_backend)


def test_llama_with_gradient_checkpointing():
    model = model_of("llama", **MORE).train()
    model.gradient_checkpointing_enable()
    check_gradients(model, "model.layers")


@pytest.mark.parametrize("paths", [None, "model.layers"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_attention_that_is_written_in_jax(paths, backend):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jax_attention.py"))
    model = model_of("llama", **MORE, initializer_range=0.3)
    check_gradients(model, paths, backend, None, "jax_blockwise")


def test_gpt2():
    check_gradients(model_of("gpt2"), "transformer.h")


def test_an_encoder_and_a_decoder():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    model = model_of("bart", transformers.AutoModelForSeq2SeqLM, encoder_ffn_dim=8, **sizes)
    check_gradients(model, ["model.encoder.layers", "model.decoder.layers"])


@pytest.mark.parametrize(
    ("name", "path", "changes"),
    [("gemma2", "model.layers", {"sliding_window": 2}), ("mamba", "backbone.layers", {})],
)
def test_layers_that_alternate_or_pass_their_index_on(name, path, changes):
    check_gradients(tiny(name, num_hidden_layers=4, **changes).to(DEVICE).eval(), path)


def test_a_first_layer_that_makes_a_bias_for_the_others():
    model = tiny("t5", num_hidden_layers=3).encoder.to(DEVICE).eval()
    found = jax.jit(make_primitive(model, scan_layers="block"))(IDS, MASK).last_hidden_state
    close(found, model(as_torch(IDS), as_torch(MASK)).last_hidden_state)


def test_a_routers_loss():
    model = tiny("qwen3_moe", num_hidden_layers=2).to(DEVICE).eval()
    f = make_primitive(model, scan_layers="model.layers")
    options = {"use_cache": False, "output_router_logits": True}
    expected = model(as_torch(IDS), **options).aux_loss
    routers = [layer.mlp.gate.weight for layer in model.model.layers]
    step = jax.value_and_grad(lambda p: f.apply(p, IDS, **options).aux_loss)
    loss, gradients = jax.jit(step)(f.params())
    close(loss, expected)
    wanted = torch.stack(torch.autograd.grad(expected, routers))
    close(gradients["model.layers.mlp.gate.weight"], wanted)


def test_a_model_that_uses_a_part_of_its_first_layer():
    model = diffusers.DiTTransformer2DModel(**DIT, num_layers=3).to(DEVICE).eval()
    batch = normal(2, 4, 8, 8), jnp.array([3, 500]), jnp.array([1, 2])
    f = make_primitive(model, scan_layers="transformer_blocks")
    close(jax.jit(f.apply)(f.params(), *batch).sample, model(*map(as_torch, batch)).sample)


def test_hidden_states_come_out_and_caches_are_refused():
    model = model_of("llama", **MORE, attn_implementation="eager")
    f = make_primitive(model, scan_layers="model.layers")
    options = {"use_cache": False, "output_hidden_states": True}
    found = jax.jit(lambda ids: f(ids, **options).hidden_states)(IDS)
    close(jnp.stack(found), torch.stack(model(as_torch(IDS), **options).hidden_states))
    with pytest.raises(errors.UnsupportedCodeError, match="use_cache=False"):
        f(IDS)


def test_torchs_own_encoder():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 3).to(DEVICE).eval(), jnp.eye(8)[None]
    close(make_primitive(model, scan_layers="layers")(x), model(as_torch(x)))


@pytest.mark.parametrize("paths", [None, "model.layers"])
def test_an_export_for_any_batch_and_length(paths):
    model = model_of("llama", **MORE).cpu()
    f = make_primitive(model, backend="xla", scan_layers=paths)
    shape = jax.export.symbolic_shape("b, t", constraints=["t >= 2"])
    logits = jax.jit(lambda ids, mask: f(ids, attention_mask=mask, use_cache=False).logits)
    artefact = jax.export.export(logits)(*[jax.ShapeDtypeStruct(shape, jnp.int32)] * 2)
    for ids, mask in (IDS, MASK), (IDS[:1, :2], MASK[:1, :2]):
        expected = model(as_torch(ids).cpu(), attention_mask=as_torch(mask).cpu()).logits
        close(artefact.call(ids, mask), expected)
