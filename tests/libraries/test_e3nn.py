"""An equivariant energy model, whose forces and their gradient need second derivatives."""

import copy

import jax
import torch
from comparing import close
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, normal, require_library, tensor

o3 = require_library("e3nn.o3")


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        irreps = o3.Irreps.spherical_harmonics(2)
        self.harmonics = o3.SphericalHarmonics(irreps, normalize=False)
        self.product = o3.FullyConnectedTensorProduct(irreps, irreps, "4x0e + 2x1o")
        self.readout = o3.Linear("4x0e + 2x1o", "1x0e")

    def forward(self, positions):
        features = self.harmonics(positions - positions.roll(1, 0))
        return self.readout(self.product(features, features.roll(1, 0))).tanh().sum()


def force_loss_gradient(model, positions):
    positions = tensor(positions, requires_grad=True)
    (forces,) = torch.autograd.grad(model(positions), positions, create_graph=True)
    weights = {name: p for name, p in model.named_parameters() if p.numel()}
    gradients = torch.autograd.grad(forces.square().sum(), [*weights.values()])
    return dict(zip(weights, gradients, strict=True))


def test_a_model_that_has_never_run_trains_on_its_forces_in_both_frameworks(backend):
    model, positions = Energy().to(DEVICE), normal(4, 3) / 2
    twin = copy.deepcopy(model)
    f = make_primitive(model, backend=backend)

    def loss(params):
        return (jax.grad(f.apply, 1)(params, positions) ** 2).sum()

    found = jax.jit(jax.grad(loss))({n: p for n, p in f.params().items() if p.size})
    expected = force_loss_gradient(twin, positions)
    close(found, expected)
    # TorchScript optimises a function on its third run.
    for _ in range(4):
        close(force_loss_gradient(model, positions), expected)
