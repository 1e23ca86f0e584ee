"""Workloads from scientific libraries. Each reads values somewhere, and is used as it comes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from bench.case import DEVICE


class Workload(NamedTuple):
    name: str
    # Maps a batch of data to a scalar.
    model: nn.Module
    draw: Callable[[], tuple[torch.Tensor, ...]]
    # Whether the gradient is in the first argument, as forces are, and not in the parameters.
    in_positions: bool = False


class Scalar(nn.Module):
    def __init__(self, loss: Callable[..., torch.Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.loss, self.parts = loss, nn.ModuleList(parts)
        self.to(DEVICE)

    def forward(self, *data: torch.Tensor) -> torch.Tensor:
        return self.loss(*self.parts, *data)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE)


def gcn(quick: bool) -> Workload:
    from torch_geometric.nn import GCN

    nodes, edges = (20, 60) if quick else (1000, 5000)

    def draw() -> tuple[torch.Tensor, ...]:
        return normal(nodes, 32), torch.randint(nodes, (2, edges), device=DEVICE)

    model = Scalar(lambda net, x, index: net(x, index).square().mean(), GCN(32, 64, 3, 8))
    return Workload(f"PyG's GCN, {nodes} nodes and {edges} new edges", model, draw)


def _lattice(side: int, spacing: float) -> Callable[[], torch.Tensor]:
    points = torch.cartesian_prod(*[torch.arange(side, device=DEVICE) * spacing] * 3)
    return lambda: points + 0.05 * spacing * normal(*points.shape)


def pair_potential(side: int, quick: bool) -> Workload:
    def energy(positions: torch.Tensor) -> torch.Tensor:
        near = (torch.cdist(positions, positions) < 2.5).triu(1)
        first, second = near.nonzero(as_tuple=True)
        attraction = (positions[first] - positions[second]).norm(dim=-1) ** -6
        return 4 * (attraction**2 - attraction).sum()

    side = 3 if quick else side
    positions = _lattice(side, 1.1)
    name = f"a pair potential with a cutoff, {side**3} atoms"
    return Workload(name, Scalar(energy), lambda: (positions(),), in_positions=True)


def ani(quick: bool) -> Workload:
    from torchani.arch import simple_ani

    side = 2 if quick else 3
    positions = _lattice(side, 1.4)
    elements = torch.tensor([1, 6, 1, 7, 1, 8], device=DEVICE).repeat(5)[None, : side**3]
    potential = simple_ani(("H", "C", "N", "O"), "wb97x-631gd").requires_grad_(False)
    model = Scalar(lambda net, x, z: net((z, x)).energies.sum(), potential)
    name = f"TorchANI, {side**3} atoms"
    return Workload(name, model, lambda: (positions()[None], elements), in_positions=True)


def exact_gp(quick: bool) -> Workload:
    import gpytorch

    count = 10 if quick else 200

    class Regression(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(*draw(), gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x: torch.Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def draw() -> tuple[torch.Tensor, ...]:
        return normal(count, 3), normal(count)

    def loss(gp: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        gp.set_train_data(x, y)
        return -gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)(gp(x), y)

    return Workload(f"a GPyTorch exact GP, {count} points", Scalar(loss, Regression()), draw)


def ode(method: str, quick: bool) -> Workload:
    from torchdiffeq import odeint

    times = torch.linspace(0, 1, 3 if quick else 20, device=DEVICE)

    def loss(field: nn.Module, start: torch.Tensor) -> torch.Tensor:
        path = odeint(lambda _, y: field(y), start, times, method=method, rtol=1e-5, atol=1e-6)
        return path.square().mean()

    field = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
    name = f"torchdiffeq's {method}, {len(times)} times"
    return Workload(name, Scalar(loss, field), lambda: (normal(32, 8),))


def neighbours(
    positions: torch.Tensor, batch: torch.Tensor, cutoff: float = 3.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The pairs of atoms in one molecule that are within the cutoff, and their distances."""
    distances = torch.cdist(positions.detach(), positions.detach())
    is_other = ~torch.eye(len(batch), dtype=torch.bool, device=batch.device)
    edges = ((distances < cutoff) & (batch[:, None] == batch) & is_other).nonzero().T
    return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)


def molecules(atoms: int, *batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions near a lattice, and atomic numbers."""
    side = math.ceil(atoms ** (1 / 3))
    points = torch.cartesian_prod(*[torch.arange(side, device=DEVICE) * 1.4] * 3)[:atoms]
    elements = torch.tensor([1, 6, 1, 7, 1, 8], device=DEVICE).repeat(atoms)[:atoms]
    return points + 0.1 * normal(*batch, atoms, 3), elements


def schnet_model() -> nn.Module:
    from torch_geometric.nn import SchNet

    return SchNet(64, 64, 3, 25, 3.0, interaction_graph=neighbours).to(DEVICE)


def schnet(quick: bool) -> Workload:
    atoms = 5 if quick else 27
    model = Scalar(lambda net, x, z: net(z, x).sum(), schnet_model())
    return Workload(f"SchNet with a neighbour list, {atoms} atoms", model, lambda: molecules(atoms))


def spline_flow(quick: bool) -> Workload:

    from nflows import distributions, flows, transforms

    def layer() -> nn.Module:
        spline = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform
        return spline(8, 32, num_bins=8, tails="linear", tail_bound=2.0)

    layers = [
        x for _ in range(1 if quick else 3) for x in (layer(), transforms.ReversePermutation(8))
    ]
    flow = flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([8]))
    model = Scalar(lambda net, x: net.log_prob(x).sum(), flow)
    return Workload("nflows' spline flow with tails", model, lambda: (normal(64, 8),))
