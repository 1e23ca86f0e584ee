"""Hugging Face models, unedited, give PyTorch's outputs and gradients on the graph backend."""

import jax
import numpy as np
import pytest

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

pytestmark = pytest.mark.pretrained


@pytest.fixture
def transformers():
    # Imported late, so that an environment without it can still deselect these tests.
    import transformers

    return transformers


def parameter_gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_resnet_gives_pytorchs_logits_and_gradients(transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    f = make_primitive(model.to(DEVICE), backend="graph")
    images, labels = normal(2, 3, 96, 96), np.array([281, 7])

    def loss(params, images):
        out = f.apply(params, pixel_values=images, labels=labels)
        return out.loss, out.logits

    ours = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(f.params(), images)

    pixels = tensor(images, requires_grad=True)
    out = model(pixel_values=pixels, labels=tensor(labels))
    out.loss.backward()
    assert_close(ours, ((out.loss, out.logits), (parameter_gradients(model), pixels.grad)))
    assert_close(f(images).logits, out.logits)


def test_gpt2_gives_pytorchs_logits_and_gradients_for_any_mask(transformers):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    f = make_primitive(model.to(DEVICE), backend="graph")
    params = f.params()
    assert "lm_head.weight" not in params  # It is tied to the embedding.

    def loss(params, batch):
        out = f.apply(params, **batch, use_cache=False)
        return out.loss, out.logits

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 12))
    # The unpadded batch comes first: a trace that baked its mask in would fail on the second.
    for lengths in ([12, 12], [12, 5]):
        mask = (np.arange(12) < np.array(lengths)[:, None]).astype(np.int64)
        labels = np.where(mask, tokens, -100)
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        ours = step(params, batch)

        model.zero_grad()
        out = model(**jax.tree.map(tensor, batch), use_cache=False)
        out.loss.backward()
        assert_close(ours, ((out.loss, out.logits), parameter_gradients(model)))
        assert_close(f(**batch, use_cache=False).logits, out.logits)
