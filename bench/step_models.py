"""Small and mid-sized models, each as a loss of one batch of data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from bench import models, scientific
from bench.case import DEVICE
from bench.scientific import Scalar, Workload, normal


def _mean_square(net: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return net(x).square().mean()


def mlp(width: int, batch: int, quick: bool) -> Workload:
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
    model = Scalar(_mean_square, nn.Sequential(*layers[:-1]))
    return Workload(f"MLP, width {width}, batch {batch}", model, lambda: (normal(batch, width),))


def transformer(quick: bool) -> Workload:
    model = Scalar(_mean_square, models.transformer(1 if quick else 2, 64))
    return Workload("transformer, width 64, 8x32 tokens", model, lambda: (normal(8, 32, 64),))


def llama(width: int, quick: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=1000, num_hidden_layers=1 if quick else 4, **sizes)
    model = Scalar(
        lambda net, ids: net(ids, labels=ids, use_cache=False).loss, LlamaForCausalLM(config)
    )
    shape = (2, 32) if width <= 64 else (4, 64)
    name = f"Llama, width {width}, {shape[0]}x{shape[1]} tokens"
    return Workload(name, model, lambda: (torch.randint(1000, shape, device=DEVICE),))


def all_pairs(quick: bool) -> Workload:
    def energy(x: torch.Tensor) -> torch.Tensor:
        squares = (x[:, None] - x).square().sum(-1) + 0.5
        return (torch.exp(-squares) + squares**-3 - squares.rsqrt()).mean()

    count = 20 if quick else 500
    name = f"all pairs of {count} points"
    return Workload(name, Scalar(energy), lambda: (normal(count, 3),), in_positions=True)


def gru_cell(quick: bool) -> Workload:
    def loss(cell: nn.Module, xs: torch.Tensor) -> torch.Tensor:
        state = xs.new_zeros(xs.shape[1:])
        for x in xs:
            state = cell(x, state)
        return state.square().mean()

    steps = 2 if quick else 20
    model = Scalar(loss, nn.GRUCell(32, 32))
    return Workload(f"a GRU cell, {steps} steps", model, lambda: (normal(steps, 8, 32),))


def zuko_flow(quick: bool) -> Workload:
    from zuko.flows import NSF

    flow = NSF(4, transforms=1 if quick else 3, hidden_features=(32, 32))
    model = Scalar(lambda net, x: -net().log_prob(x).mean(), flow)
    return Workload("zuko's spline flow, batch 64", model, lambda: (normal(64, 4),))


def fixed_gcn(quick: bool) -> Workload:
    """The graph is normalised once, as PyG's users do for one that never changes."""
    from torch_geometric.nn import GCN
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    nodes, count = (20, 60) if quick else (1000, 5000)
    edges, weights = gcn_norm(torch.randint(nodes, (2, count), device=DEVICE), num_nodes=nodes)
    net = GCN(32, 64, 3, 8, normalize=False)
    model = Scalar(lambda net, x: net(x, edges, weights).square().mean(), net)
    return Workload(f"GCN on a fixed graph, {nodes} nodes", model, lambda: (normal(nodes, 32),))


def acquisition(quick: bool) -> Workload:
    from botorch.acquisition import LogExpectedImprovement
    from botorch.models import SingleTaskGP

    points = torch.rand(8 if quick else 50, 6, dtype=torch.float64, device=DEVICE)
    scores = -(points - 0.3).square().sum(-1, keepdim=True)
    gp: Any = SingleTaskGP(points, scores).requires_grad_(False)
    model = Scalar(lambda net, x: net(x).sum(), LogExpectedImprovement(gp, scores.max()))

    def draw() -> tuple[torch.Tensor]:
        return (torch.rand(16, 1, 6, dtype=torch.float64, device=DEVICE),)

    return Workload("BoTorch's LogEI, 16 starts", model, draw, in_positions=True)


def depthwise_net(quick: bool) -> Workload:
    """Not ReLU, whose gradient jumps where rounding moves an activation across zero."""
    width, side = (8, 8) if quick else (32, 32)

    def block() -> list[nn.Module]:
        depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        return [depthwise, nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 1), nn.SiLU()]

    net = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.SiLU(), *block(), *block())
    name = f"plain and depthwise convolutions, 8x{side}x{side}"
    return Workload(name, Scalar(_mean_square, net), lambda: (normal(8, 3, side, side),))


# Each with the package that it needs, if any.
TWELVE: dict[str, tuple[Callable[[bool], Workload], str | None]] = {
    "mlp": (partial(mlp, 32, 8), None),
    "wide-mlp": (partial(mlp, 256, 256), None),
    "transformer": (transformer, None),
    "llama": (partial(llama, 64), "transformers"),
    "wide-llama": (partial(llama, 256), "transformers"),
    "pairs": (all_pairs, None),
    "gru": (gru_cell, None),
    "rk4": (partial(scientific.ode, "rk4"), "torchdiffeq"),
    "zuko": (zuko_flow, "zuko"),
    "gcn": (fixed_gcn, "torch_geometric"),
    "gp": (scientific.exact_gp, "gpytorch"),
    "botorch": (acquisition, "botorch"),
}
