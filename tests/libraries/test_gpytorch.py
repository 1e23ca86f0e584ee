"""An exact Gaussian process, which caches its solves once it is in evaluation mode."""

import copy

import jax
import numpy as np
import pytest
import torch
from comparing import assert_value_and_gradient, close

from jaxtorch_prim import make_primitive
from support import DEVICE, normal, require_library, tensor

gpytorch = require_library("gpytorch")


class Process(gpytorch.models.ExactGP):
    def __init__(self):
        x = torch.linspace(-2, 2, 12)[:, None]
        super().__init__(x, x[:, 0].sin(), gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def predict(model, x):
    posterior = model(x)
    return torch.stack([posterior.mean, posterior.variance])


def test_the_gradient_of_the_marginal_likelihood():
    def likelihood(model):
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        return objective(model(*model.train_inputs), model.train_targets)

    assert_value_and_gradient(Process(), likelihood)


@pytest.mark.parametrize("has_cache", [False, True])
def test_predictions_after_load(has_cache):
    model, x = Process().to(DEVICE).eval(), normal(5, 1)
    twin = copy.deepcopy(model)
    if has_cache:
        with torch.no_grad():
            predict(model, tensor(x))
    f = make_primitive(model, method=predict)
    before = f(x)
    f.load(jax.tree.map(lambda value: value - 1, f.params()))
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter -= 1
    expected = predict(twin, tensor(x))
    assert not np.allclose(before, f(x), atol=1e-2)
    close((f(x), predict(model, tensor(x))), (expected, expected))
