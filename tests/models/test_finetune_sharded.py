"""The sharded fine-tuning example has PyTorch's losses, and saves what `from_pretrained` opens."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import assert_close, free_address, run_together

pytestmark = pytest.mark.pretrained

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_sharded.py"
SCRIPT, STEPS = runpy.run_path(str(EXAMPLE)), 2


def check(name, output, saved, has_experts=False):
    """Compares the loss at each step, and the saved model's, with plain PyTorch's."""
    folder, ids, _ = SCRIPT["load"](name)
    ids = torch.tensor(ids).long()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimiser, expected = torch.optim.Adam(model.parameters(), SCRIPT["LEARNING_RATE"]), []

    def loss_of(model):
        if not has_experts:
            return model(ids, labels=ids).loss
        balance = model(ids[:, :-1], output_router_logits=True).aux_loss
        return model(ids, labels=ids).loss + model.router_aux_loss_coef * balance

    for _ in range(STEPS):
        optimiser.zero_grad()
        expected.append(loss := loss_of(model))
        loss.backward()
        optimiser.step()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(saved)
    found = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    expected.append(loss_of(model))
    assert_close([*found, loss_of(tuned)], expected, 1e-4)
    assert expected[-1] < 0.999 * expected[0]


def test_smollm2_on_four_devices(tmp_path):
    [output] = run_together(EXAMPLE, [f"--steps={STEPS}", f"--save={tmp_path}"], devices=4)
    check(SCRIPT["MODEL"], output, tmp_path)


def test_a_mixture_of_experts_through_the_nnx_layer(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    folder, saved = tmp_path / "experts", tmp_path / "out"
    options = [f"--experts={folder}", f"--steps={STEPS}", f"--save={saved}"]
    [output] = run_together(EXAMPLE, options, devices=4)
    assert "experts.7.w3.weight" in "".join(load_file(folder / "model.safetensors"))
    check(str(folder), output, saved, has_experts=True)


def test_two_processes(tmp_path):
    folder, small, saved = SCRIPT["load"](SCRIPT["MODEL"])[0], tmp_path / "small", tmp_path / "out"
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2, hidden_size=72)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(small, max_shard_size="1MB")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(small)
    shared = f"--model={small}", f"--steps={STEPS}", f"--save={saved}", "--processes=2"
    shared += (f"--coordinator={free_address()}",)
    outputs = run_together(EXAMPLE, [*shared, "--process=0"], [*shared, "--process=1"], devices=2)
    check(str(small), outputs[1], saved)
