import functools

import jax
import pytest
import torch
from huggingface_hub import hf_hub_download

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close

pytestmark = pytest.mark.pretrained


def test_the_loop_generates_what_transformers_does_and_stops_at_the_end_token(example):
    script, steps = example("generate_gpt2"), 12
    tokenizer, model = script.load()
    prompts = ["The best way to learn a language is", "In 1969, the"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    assert not batch["attention_mask"].all()
    arrays = (batch[name].cpu().numpy() for name in ("input_ids", "attention_mask"))
    generate = functools.partial(script.generate, model, *arrays, jax.random.key(0), steps=steps)

    def expected(end):
        options = {"max_new_tokens": steps, "eos_token_id": end, "pad_token_id": end}
        tokens = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
        return [row + [end] * (steps - len(row)) for row in tokens.tolist()]

    greedy = expected(tokenizer.eos_token_id)
    for end in tokenizer.eos_token_id, greedy[1][3]:
        assert generate(temperature=1e-6, end=end).tolist() == expected(end)
    assert generate(temperature=1.0, end=tokenizer.eos_token_id).tolist() != greedy


def test_the_hubs_checkpoint_is_read_although_it_has_obsolete_buffers(example):
    script = example("generate_gpt2")
    model = script.load()[1]
    with torch.device("meta"):
        f = make_primitive(type(model)(model.config))
    file = hf_hub_download(script.MODEL, "model.safetensors")
    assert_close(f.params(checkpoint=file), dict(model.named_parameters()), 0, 0)
