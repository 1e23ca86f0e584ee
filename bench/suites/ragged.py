"""`vmap` and second derivatives of libraries whose sizes depend on values, as they come.

Each case has a target against every right way that PyTorch has, and so against the fastest.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from bench import peers, scientific
from bench.case import DEVICE, FASTEST, OURS, TORCH_COMPILE, Case, Check, Run, Target, as_array
from jaxtorch_prim import make_primitive

BY_HAND = "PyTorch, batched by hand"
BATCHED_AUTOGRAD = "PyTorch, batched autograd"
LOOP = "PyTorch, in a loop"
# How many batches of data a run goes through.
_BATCHES = 4

Function = Callable[..., Any]


def _case(
    name: str,
    draw: Callable[[], torch.Tensor],
    ours: Callable[[str], Function],
    in_torch: dict[str, Function],
    bound: float,
    *,
    with_memory: bool = False,
    fastest_bound: float | None = None,
) -> Case:
    """`ours` takes the name of a backend."""
    batches = [draw() for _ in range(_BATCHES)]

    def from_jax(backend: str) -> Run:
        step, arrays = jax.jit(ours(backend)), [*map(as_array, batches)]
        return lambda: [jax.block_until_ready(step(x)) for x in arrays]

    def plain(function: Function) -> Callable[[], Run]:
        return lambda: lambda: [function(x) for x in batches]

    contenders = {way: plain(function) for way, function in in_torch.items()}
    contenders |= {OURS: partial(from_jax, "auto"), FASTEST: partial(from_jax, "fastest")}
    first = next(iter(in_torch.values()))
    contenders[TORCH_COMPILE] = lambda: plain(peers.torch_compile(first, sizes_vary=True))()
    kinds = (False, True) if with_memory else (False,)
    # A loop needs the least memory, at any speed, so memory is set against the first way alone.
    ways = [(way, kind) for kind in kinds for way in list(in_torch)[: 1 if kind else None]]
    targets = tuple(Target(way, 1 / bound, memory=kind) for way, kind in ways)
    targets += tuple(Target(way, 1 / (fastest_bound or bound), of=FASTEST) for way in in_torch)
    return Case(name, contenders, calls=_BATCHES, targets=targets, tolerance=1e-3, is_apart=True)


def _gradient(function: Function) -> Function:
    def gradient(x: torch.Tensor) -> torch.Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return gradient


def _looped(function: Function) -> Function:
    return lambda rows: torch.stack([function(row) for row in rows])


def ani_cases(quick: bool) -> Iterator[Case]:
    from torchani.arch import simple_ani

    atoms, replicas = (4, 3) if quick else (9, 32)
    potential = simple_ani(("H", "C", "N", "O"), "wb97x-631gd").requires_grad_(False).to(DEVICE)
    example, elements = scientific.molecules(atoms)

    def energies(x: torch.Tensor) -> torch.Tensor:
        return potential((elements.expand(len(x), -1), x)).energies

    def energy(x: torch.Tensor) -> torch.Tensor:
        return energies(x[None])[0]

    def wrapped(backend: str) -> Function:
        def method(net: Any, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
            return net((z[None], x[None])).energies[0]

        f = make_primitive(
            potential, method=method, backend=backend, example_args=(example, elements)
        )
        return lambda x: f(x, as_array(elements))

    def hessian_by_hand(x: torch.Tensor) -> torch.Tensor:
        """One copy of the molecule for each coordinate."""
        copies = x.expand(x.numel(), -1, -1).clone().requires_grad_()
        (forces,) = torch.autograd.grad(energies(copies).sum(), copies, create_graph=True)
        basis = torch.eye(x.numel(), device=DEVICE).view_as(copies)
        return torch.autograd.grad(forces, copies, basis)[0].view(*x.shape, *x.shape)

    yield _case(
        f"TorchANI, {atoms} atoms: forces of {replicas} replicas",
        lambda: scientific.molecules(atoms, replicas)[0],
        lambda backend: jax.vmap(jax.grad(wrapped(backend))),
        {BY_HAND: _gradient(energies)},
        1.2,
    )
    yield _case(
        f"TorchANI, {atoms} atoms: the Hessian",
        lambda: scientific.molecules(atoms)[0],
        lambda backend: jax.hessian(wrapped(backend)),
        {
            BATCHED_AUTOGRAD: lambda x: torch.autograd.functional.hessian(
                energy, x, vectorize=True
            ),
            BY_HAND: hessian_by_hand,
        },
        1.2,
    )


def schnet_cases(quick: bool) -> Iterator[Case]:
    atoms, count = (4, 3) if quick else (12, 16)
    model, elements = scientific.schnet_model(), scientific.molecules(atoms)[1]
    batch = torch.arange(count, device=DEVICE).repeat_interleave(atoms)
    named = dict(model.named_parameters())

    def by_hand(x: torch.Tensor) -> list[torch.Tensor]:
        x = x.flatten(0, 1).detach().requires_grad_()
        energy = model(elements.repeat(count), x, batch).sum()
        (forces,) = torch.autograd.grad(energy, x, create_graph=True)
        loss = (forces - x.detach()).square().mean()
        return list(torch.autograd.grad(loss, [*named.values()], materialize_grads=True))

    def ours(backend: str) -> Function:
        f, z = make_primitive(model, backend=backend), as_array(elements)

        def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
            params = dict(zip(named, weights, strict=True))
            forces = jax.vmap(jax.grad(lambda x: f.apply(params, z, x).sum()))(x)
            return ((forces - x) ** 2).mean()

        weights = [*map(as_array, named.values())]
        return lambda x: jax.grad(loss)(weights, x)

    yield _case(
        f"SchNet with a neighbour list: the weights' gradient of a loss on forces, batch {count}",
        lambda: scientific.molecules(atoms, count)[0],
        ours,
        {BY_HAND: by_hand},
        1.2,
    )


def flow_cases(quick: bool) -> Iterator[Case]:
    model = scientific.spline_flow(quick).model.requires_grad_(False)

    def ours(backend: str) -> Function:
        f = make_primitive(model, backend=backend)
        return jax.vmap(jax.grad(lambda x: f(x[None])))

    yield _case(
        "nflows' spline flow with tails: gradients of 16 chains",
        lambda: torch.randn(16, 8, device=DEVICE),
        ours,
        {BY_HAND: _gradient(model)},
        1.0,
        fastest_bound=0.3,
    )
    yield _case(
        "nflows' spline flow with tails: the Hessian at one point",
        lambda: torch.randn(1, 8, device=DEVICE),
        lambda backend: jax.hessian(make_primitive(model, backend=backend)),
        {BATCHED_AUTOGRAD: partial(torch.autograd.functional.hessian, model, vectorize=True)},
        1.2,
    )


def pair_cases(quick: bool) -> Iterator[Case]:
    atoms, replicas = (8, 3) if quick else (300, 16)
    energy = scientific.pair_potential(0, quick).model

    def by_hand(x: torch.Tensor) -> torch.Tensor:
        rows, first, second = (torch.cdist(x, x) < 2.5).triu(1).nonzero(as_tuple=True)
        attraction = (x[rows, first] - x[rows, second]).norm(dim=-1) ** -6
        return 4 * (attraction**2 - attraction).sum()

    yield _case(
        f"A pair potential on {atoms} atoms: forces of {replicas} replicas",
        lambda: scientific.molecules(atoms, replicas)[0],
        lambda backend: jax.vmap(jax.grad(make_primitive(energy, backend=backend))),
        {BY_HAND: _gradient(by_hand), LOOP: _looped(_gradient(energy))},
        1.2,
        with_memory=True,
    )


def mace_cases(quick: bool) -> Iterator[Check]:
    from e3nn.o3 import Irreps
    from mace import modules

    atoms, width = (3, 2) if quick else (6, 16)
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.MACE(
        r_max=3.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=2,
        hidden_irreps=Irreps(f"{width}x0e+{width}x1o"),
        MLP_irreps=Irreps(f"{width}x0e"),
        atomic_energies=np.zeros(2),
        avg_num_neighbors=4,
        atomic_numbers=[1, 8],
        correlation=2,
        gate=torch.nn.functional.silu,
    ).to(DEVICE)
    x, batch = scientific.molecules(atoms)[0], torch.zeros(atoms, dtype=torch.int64, device=DEVICE)
    edges = scientific.neighbours(x, batch)[0]

    def energy(net: Any, positions: torch.Tensor) -> torch.Tensor:
        shifts = positions.new_zeros(edges.shape[1], 3)
        data = {
            "positions": positions,
            "node_attrs": torch.eye(2, device=DEVICE)[torch.arange(atoms) % 2],
            "edge_index": edges,
            "shifts": shifts,
            "unit_shifts": shifts,
            "cell": positions.new_zeros(3, 3),
            "batch": batch,
            "ptr": batch.new_tensor([0, atoms]),
        }
        return net(data, compute_force=False)["energy"].sum()

    def first_call() -> dict[str, float]:
        expected = torch.autograd.functional.hessian(partial(energy, model), x, vectorize=True)
        start = time.perf_counter()
        found = np.asarray(jax.jit(jax.hessian(make_primitive(model, method=energy)))(as_array(x)))
        seconds = time.perf_counter() - start
        np.testing.assert_allclose(found, expected.cpu(), atol=1e-3 * float(expected.abs().max()))
        return {"seconds": seconds}

    yield Check(f"The first call of a MACE model's Hessian, {atoms} atoms", first_call, at_most=4.5)
