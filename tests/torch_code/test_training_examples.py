import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from agreement import assert_agrees

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

pytest.importorskip("optax")
pytest.importorskip("tqdm")


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_conv_net_learns_and_goes_back_to_pytorch(capsys):
    assert example("train_convnet")["main"](steps=60) > 0.9
    assert "after 60 steps" in capsys.readouterr().out


def test_force_field_learns_the_vibrations():
    learnt, true = example("force_field")["main"]()
    assert_close(true, jnp.array([1.5, 1.5, 3]), atol=1e-5)
    assert_close(learnt, true, rtol=0.1)


def test_force_field_has_pytorch_s_second_derivatives(backend):
    model, positions = example("force_field")["ForceField"]().to(DEVICE), normal(3, 2)
    assert_agrees(model, positions, backend, method=lambda model, x: model(x)["forces"])
    f = make_primitive(model, backend=backend)
    expected = torch.autograd.functional.hessian(lambda x: model(x)["energy"], tensor(positions))
    assert_close(jax.hessian(lambda x: f(x)["energy"])(positions), expected, 1e-4, 1e-5)
