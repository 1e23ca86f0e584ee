"""Jacobians and mapped gradients of unedited libraries, beside each right way in PyTorch."""

from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import nn

from bench import peers
from bench.case import DEVICE, OURS, TORCH_COMPILE, Case, Run, Target, as_array, compiled
from jaxtorch_prim import make_primitive

BATCHED_AUTOGRAD = "PyTorch, batched autograd"
HAND_BATCHED = "PyTorch, batched by hand"
LOOP = "PyTorch, in a loop"


def solver_cases(quick: bool) -> Iterator[Case]:
    """`torch.func` and torch's forward mode both refuse this solver's custom Functions."""
    from torchdiffeq import odeint

    torch.manual_seed(0)
    field = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)).to(DEVICE)
    times = torch.tensor([0, 0.1 if quick else 2.0], device=DEVICE)
    start, basis = torch.randn(8, device=DEVICE), torch.eye(8, device=DEVICE)

    def solve(field: nn.Module, y: torch.Tensor) -> torch.Tensor:
        return odeint(lambda _, y: field(y), y, times, method="dopri5", rtol=1e-5, atol=1e-6)[-1]

    def batched() -> torch.Tensor:
        y = start.detach().requires_grad_()
        return torch.autograd.grad(solve(field, y), y, basis, is_grads_batched=True)[0]

    def looped() -> torch.Tensor:
        y = start.detach().requires_grad_()
        end = solve(field, y)
        return torch.stack([torch.autograd.grad(end, y, u, retain_graph=True)[0] for u in basis])

    for jacobian in (jax.jacfwd, jax.jacrev):

        def ours(jacobian: Any = jacobian) -> Run:
            return compiled(jacobian(make_primitive(field, method=solve)), as_array(start))

        yield Case(
            f"{jacobian.__name__} of torchdiffeq's dopri5, 8 states",
            {BATCHED_AUTOGRAD: lambda: batched, LOOP: lambda: looped, OURS: ours},
            targets=(Target(BATCHED_AUTOGRAD, 1 / 2.5), Target(LOOP, 1 / 2.5)),
        )


def acquisition_cases(quick: bool) -> Iterator[Case]:
    """Its sampler and its model fill their caches in the first call, which nobody has made."""
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.models import SingleTaskGP
    from botorch.sampling import SobolQMCNormalSampler

    torch.manual_seed(0)
    points = torch.rand(8 if quick else 50, 6, dtype=torch.float64, device=DEVICE)
    scores = -(points - 0.3).square().sum(-1, keepdim=True)
    starts = torch.rand(3 if quick else 16, 3, 6, dtype=torch.float64, device=DEVICE)

    def fresh() -> nn.Module:
        sampler = SobolQMCNormalSampler(torch.Size([8 if quick else 256]), seed=0)
        return qLogExpectedImprovement(SingleTaskGP(points, scores), scores.max(), sampler)

    def by_hand(acquisition: peers.Function) -> Run:
        def run() -> tuple[torch.Tensor, torch.Tensor]:
            x = starts.detach().requires_grad_()
            values = acquisition(x)
            return values.detach(), torch.autograd.grad(values.sum(), x)[0]

        return run

    def ours() -> Run:
        f = make_primitive(fresh())
        step = jax.jit(jax.vmap(jax.value_and_grad(lambda x: f(x)[0])))
        with jax.enable_x64():
            x = as_array(starts)

        def run() -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(step(x))

        return run

    yield Case(
        f"BoTorch's qLogEI and its gradient, {len(starts)} starts",
        {
            HAND_BATCHED: lambda: by_hand(fresh()),
            OURS: ours,
            TORCH_COMPILE: lambda: by_hand(peers.torch_compile(fresh())),
        },
        targets=(Target(HAND_BATCHED, 1),),
        is_apart=True,
    )
