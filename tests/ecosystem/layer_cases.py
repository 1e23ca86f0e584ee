"""Torch modules for the tests of the Flax and Equinox layers, and PyTorch's answers for them."""

import copy

import jax
import torch
from torch import nn

from support import DEVICE, tensor


def normalised_net():
    """With running statistics and a frozen parameter."""
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
    net[3].bias.requires_grad_(False)
    return net.to(DEVICE)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(4), persistent=False)

    def forward(self, tokens, *, scale=1.0):
        return self.head((self.embed(tokens) + self.positions[:, None]).tanh()) * scale


def gradients(net):
    return {name: p.grad for name, p in net.named_parameters() if p.requires_grad}


def trained_copy(net, x, steps, rate, decay):
    """After SGD with weight decay on the mean square of the result."""
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), rate, weight_decay=decay)
    for _ in range(steps):
        optimizer.zero_grad()
        net(tensor(x)).square().mean().backward()
        optimizer.step()
    return net


def stacked(tables):
    tables = list(tables)
    return {name: torch.stack([table[name] for table in tables]) for name in tables[0]}


def published(folder):
    """Returns a trained net of four like layers, its twin on the meta device, and the options."""

    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(4)))

    net, mesh = build(), jax.sharding.Mesh(jax.devices()[:2], "x")
    net(torch.randn(8, 4))
    for layer in net:
        layer[0].bias.requires_grad_(False)
    torch.save(net.state_dict(), folder / "net.pt")

    def sharding(name, struct):
        return jax.NamedSharding(mesh, jax.P(None, "x"))

    options = {"scan_layers": "", "checkpoint": folder, "sharding": sharding}
    return net.to(DEVICE), copy.deepcopy(net).to("meta"), options
