"""A first gradient runs the user's code twice at most: for the shapes, and under autograd."""

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4)),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
}


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("name", MODELS)
def test_a_first_gradient_runs_the_code_twice(name, backend, jit, capsys):
    model, x = MODELS[name]().to(DEVICE), normal(2, 3, 8)

    def announced(module, x):
        print("ran")
        return module(x).sin().sum()

    f = make_primitive(model, method=announced, backend=backend)
    gradient = jax.grad(lambda params, buffers: f.apply_stateful(params, buffers, x)[0])
    found = jit(gradient)(f.params(), f.buffers())
    assert capsys.readouterr().out.count("ran") == 2
    own = dict(model.named_parameters())
    expected = torch.autograd.grad(announced(model, tensor(x)), list(own.values()))
    assert_close(found, dict(zip(own, expected, strict=True)), atol=1e-5)
