"""Tiny models of many architectures, called as users call them: padded, with labels, training."""

import copy

import diffusers
import jax
import numpy as np
import pytest
import torch
import transformers
from architectures import DIFFUSERS, FAMILIES, SIZES, without_dropout
from comparing import as_torch, close

from jaxtorch_prim import make_primitive


def check_step(model, batch, loss_of):
    twin, f = copy.deepcopy(model), make_primitive(model)
    expected = loss_of(twin(**jax.tree.map(as_torch, batch)))
    trained = {name: p for name, p in twin.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(expected, [*trained.values()], materialize_grads=True)
    state = {name: value for name, value in f.buffers().items() if "running_" in name}
    state |= {name: value for name, value in f.buffers().items() if "num_batches" in name}

    def loss(params, batch):
        return loss_of(f.apply_stateful(params, state, **batch, rng=jax.random.key(0))[0])

    params = f.params(trainable=True)
    close(loss(params, batch), expected)
    found = jax.jit(jax.value_and_grad(loss))(params, batch)
    close(found, (expected, dict(zip(trained, gradients, strict=True))))
    assert any(np.any(gradient) for gradient in found[1].values())


@pytest.mark.parametrize(
    ("head", "name", "options", "batch"),
    [
        pytest.param(head, name, options, batch, id=name)
        for head, models, batch in FAMILIES
        for name, options in models.items()
    ],
)
def test_transformers(head, name, options, batch):
    config = transformers.AutoConfig.for_model(name, **SIZES, **options)
    check_step(without_dropout(head.from_config(config)), batch, lambda result: result.loss)


@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers(name):
    options, batch = DIFFUSERS[name]
    model = without_dropout(getattr(diffusers, name)(**options))
    check_step(model, batch, lambda result: (result.sample**2).mean())
