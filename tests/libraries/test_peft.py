"""A direct call follows peft's adapter switches."""

import jax
import numpy as np
import peft
import pytest
import torch
from comparing import assert_value_and_gradient, close
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, normal, tensor


@pytest.fixture
def model():
    config = peft.LoraConfig(target_modules=["0", "2"], r=2, init_lora_weights=False)
    base = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", config)
    return model.to(DEVICE).eval()


def test_the_adapters_gradient(model, any_backend):
    assert_value_and_gradient(model, lambda m, x: m(x), normal(5, 4), backend=any_backend)


def test_each_switch_is_seen(model, any_backend):
    f, x = make_primitive(model, backend=any_backend), normal(5, 4)

    def checked():
        found = jax.block_until_ready((f(x), f.apply(f.params(), x)))
        with torch.no_grad():
            close(found, (model(tensor(x)),) * 2)
        return found[0]

    first = checked()
    with model.disable_adapter():
        assert not np.allclose(checked(), first)
    close(checked(), first)
    model.merge_adapter()
    close(checked(), first)
    model.unmerge_adapter()
    model.set_adapter("other")
    assert not np.allclose(checked(), first)
