"""Weights that are tensor subclasses run frozen."""

import jax
import peft
import pytest
import torch
import transformers
from comparing import close
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, normal, require_library, tensor

quantization = require_library("torchao.quantization")


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_a_quantised_model(config, any_backend):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).to(DEVICE)
    quantization.quantize_(model, getattr(quantization, config)())
    f, x = make_primitive(model, backend=any_backend), normal(4, 32)
    assert list(f.params()) == ["0.bias", "2.bias"]
    close(jax.jit(f)(x), model(tensor(x)))
    close(jax.vmap(f)(x[None])[0], model(tensor(x)))


@pytest.mark.parametrize("backend", ["eager", "graph", "xla"])
def test_lora_trains_on_top(backend):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).to(DEVICE)
    quantization.quantize_(
        model,
        quantization.Int8WeightOnlyConfig(),
        lambda part, name: isinstance(part, nn.Linear) and "lora" not in name,
    )
    f, ids = make_primitive(model, backend=backend), jax.numpy.arange(6)[None]
    params = {name: array for name, array in f.params().items() if "lora" in name}
    model(tensor(ids).long(), labels=tensor(ids).long()).loss.backward()
    found = jax.jit(jax.grad(lambda p: f.apply(p, ids, labels=ids).loss))(params)
    assert len(found) == 4
    for name, gradient in found.items():
        close(gradient, model.get_parameter(name).grad)
    f.load(found)
    with torch.no_grad():
        close(f(ids).logits, model(tensor(ids).long()).logits)
