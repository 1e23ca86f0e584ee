import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, assert_close, tensor

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "finetune_minilm.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def finetune_in_torch(model, batch, optimizer, temperature, steps):
    batch = {name: tensor(value) for name, value in batch.items()}
    losses = []
    for _ in range(steps):
        hidden = model(**batch).last_hidden_state
        pooled = (hidden * batch["attention_mask"][..., None]).sum(1)
        questions, answers = F.normalize(pooled).chunk(2)
        labels = torch.arange(len(questions), device=DEVICE)
        loss = F.cross_entropy(questions @ answers.T / temperature, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_three_optax_steps_equal_three_pytorch_steps(example):
    ours = example.AutoModel.from_pretrained(example.MODEL).to(DEVICE)
    theirs = copy.deepcopy(ours)
    start = copy.deepcopy(ours.state_dict())
    batch = example.tokenize(example.PAIRS)
    assert not batch["attention_mask"].all()

    # Momentum, since Adam would turn the rounding noise of a zero gradient into a full step.
    losses = example.finetune(ours, batch, example.optax.sgd(1e-3, momentum=0.9), steps=3)
    optimizer = torch.optim.SGD(theirs.parameters(), 1e-3, momentum=0.9)
    expected = finetune_in_torch(theirs, batch, optimizer, example.TEMPERATURE, steps=3)

    assert_close(losses, expected)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-7)
    assert max((ours.state_dict()[name] - old).abs().max() for name, old in start.items()) > 1e-4


def test_example_lowers_the_loss_and_saves_the_trained_model(example, tmp_path, capsys):
    example.main(["--steps", "3", "--save", str(tmp_path)])
    first, last = map(float, capsys.readouterr().out.split("loss:")[1].split("->"))
    assert last < first

    saved = example.AutoModel.from_pretrained(tmp_path).to(DEVICE)
    optimizer = torch.optim.SGD(saved.parameters())
    batch = example.tokenize(example.PAIRS)
    assert finetune_in_torch(saved, batch, optimizer, example.TEMPERATURE, steps=1)[0] < last
