"""Hugging Face models as plain StableHLO: exported, then run where torch is never imported."""

import jax
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import DEVICE, normal, run_python, tensor

pytestmark = pytest.mark.pretrained

TOKENS = np.random.default_rng(0).integers(1000, size=(2, 12), dtype=np.int32)
MASK = (np.arange(12) < np.array([[12], [5]])).astype(np.int32)
TEXT = {"input_ids": TOKENS, "attention_mask": MASK}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", TEXT, {}),
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        TEXT | {"labels": np.where(MASK, TOKENS, -100)},
        {"use_cache": False},
    ),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        {"pixel_values": np.asarray(normal(2, 3, 64, 64)), "labels": np.array([281, 7], np.int32)},
        {},
    ),
}
SERVE = """
    import sys, jax, numpy as np
    step = jax.export.deserialize(bytearray(open("artefact", "rb").read())).call
    (loss, others), gradients = step(dict(np.load("params.npz")), dict(np.load("batch.npz")))
    np.savez("results.npz", loss=loss, **others, **gradients)
    assert not {"torch", "jaxtorch_prim"} & sys.modules.keys()
"""


def run(model, batch, options, gates=None):
    """The loss, the outputs, and which side of zero each ReLU's input was on.

    A ReLU input that is zero within rounding may fall on either side, and one such flip moves
    ResNet's gradients by 1e-3, between PyTorch's own float32 and float64 too. So the reference
    is given `gates`, the sides that XLA took.
    """
    sides = {}

    def note(relu, inputs, output):
        key = f"gate {len(sides)}"
        sides[key] = inputs[0] > 0
        return output if gates is None else inputs[0] * tensor(gates[key])

    for part in model.modules():
        if isinstance(part, torch.nn.ReLU):
            part.register_forward_hook(note)
    out = model(**batch, **options)
    if "loss" in out:
        return out.loss, {"outputs": out.logits} | sides
    return out.pooler_output.square().sum(), {"outputs": out.last_hidden_state} | sides


@pytest.mark.parametrize("name", MODELS)
def test_an_exported_gradient_step_gives_pytorchs_numbers(name, tmp_path):
    import transformers

    kind, batch, options = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name).to(DEVICE)
    f = make_primitive(model, method=run, backend="xla")
    params = f.params()
    step = jax.jit(jax.value_and_grad(lambda p, b: f.apply(p, b, options), has_aux=True))
    # ResNet's gates are flags, and a call that returns a flag keeps a custom call to raise with.
    floats = jax.jit(lambda *args: [x for x in jax.tree.leaves(step(*args)) if x.dtype != bool])
    assert "custom_call" not in floats.lower(params, batch).as_text()
    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(params, batch)
    assert "custom_call" not in exported.mlir_module()
    (tmp_path / "artefact").write_bytes(exported.serialize())
    np.savez(tmp_path / "params.npz", **params)
    np.savez(tmp_path / "batch.npz", **batch)
    run_python(SERVE, cwd=tmp_path, timeout=600)
    with np.load(tmp_path / "results.npz") as results:
        ours = dict(results)
    for path in tmp_path.glob("*.npz"):
        path.unlink()

    tensors = {k: tensor(x).long() if x.dtype == np.int32 else tensor(x) for k, x in batch.items()}
    value, sides = run(model, tensors, options, ours)
    outputs = sides.pop("outputs")
    flips = sum((tensor(ours[key]) != side).sum() for key, side in sides.items())
    assert flips <= 1e-5 * sum(side.numel() for side in sides.values())
    value.backward()
    gradients = {key: weight.grad for key, weight in model.named_parameters()}
    # The true gradient of an attention key's bias is zero, so both sides have only rounding there.
    rounding = 1e-7 * max(gradient.norm().item() for gradient in gradients.values())
    for key, expected in ({"loss": value, "outputs": outputs} | gradients).items():
        error = (tensor(ours[key]) - expected).norm()
        assert error <= 1e-4 * expected.norm() + rounding, key
