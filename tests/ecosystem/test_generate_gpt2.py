import numpy as np
import pytest

from jaxtorch_prim import make_primitive
from support import DEVICE

pytestmark = pytest.mark.pretrained


def test_a_scan_generates_what_transformers_does_for_padded_prompts(example):
    script, steps = example("generate_gpt2"), 12
    tokenizer, model = script.load()
    prompts = ["The best way to learn a language is", "In 1969, the"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    assert not batch["attention_mask"].all()
    expected = model.generate(**batch, max_new_tokens=steps, do_sample=False)[:, -steps:]

    f = make_primitive(model, method=script.decode, backend="graph")
    arrays = (batch[name].cpu().numpy() for name in ("input_ids", "attention_mask"))
    assert script.generate(f, *arrays, steps).tolist() == expected.tolist()


def test_a_cache_object_as_an_argument_is_an_error_that_names_the_fix(example):
    script = example("generate_gpt2")
    f = make_primitive(script.load()[1], method=lambda model, *args: model(*args).logits)
    with pytest.raises(TypeError, match=r"args\[1\] is a DynamicCache.*as arrays"):
        f(np.array([[1]]), script.DynamicCache())
