"""Checks of linear maps at run time, such as that two are adjoint: ⟨Av, u⟩ = ⟨v, Aᴴu⟩."""

from collections.abc import Callable
from typing import Literal

import torch

from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors


def probes(like: Tensors, size: Literal["tiny", "plain", "huge"]) -> list[torch.Tensor]:
    """Fixed, patternless values of both signs.

    Tiny ones stay clear of any clipping, and huge ones run into it. Those also have the opposite
    signs and other proportions, so that a normalisation does not pass for linear.
    """
    made = []
    for number, tensor in enumerate(like):
        steps = torch.ones_like(tensor, dtype=torch.float64).flatten().cumsum(0) + 0.37 * number
        squares = steps * steps
        values = (squares * 0.754877666).sin()
        if tensor.is_complex():
            values = torch.complex(values, (squares * 0.569840291).cos())
        scale = min(2.0**24, torch.finfo(tensor.dtype).max ** 0.4)
        if size == "tiny":
            values = values / scale
        elif size == "huge":
            values = values * (squares * 0.430159709).cos().add(1.25) * -scale
        made.append((2 * values).view(tensor.shape).to(tensor.dtype))
    return made


def require_adjoint(
    guard: OperatorGuard,
    left: tuple[Tensors, Tensors],
    right: tuple[Tensors, Tensors],
    message: str,
) -> None:
    """Fails the call unless the two inner products agree within rounding."""
    guard.require(are_adjoint(guard, left, right, 0), message)


@torch.no_grad()
def are_adjoint(
    guard: OperatorGuard,
    left: tuple[Tensors, Tensors],
    right: tuple[Tensors, Tensors],
    batch_rank: int,
) -> torch.Tensor:
    """Whether the two inner products agree. Each side's first factor may have a batch axis."""
    terms = []
    for sign, side in ((1, left), (-1, right)):
        for a, b in zip(*side, strict=True):
            product = sign * (_precise(a) * _precise(b).conj()).real
            terms.append(product.reshape(*a.shape[:batch_rank], b.numel()))
    flat = torch.cat(terms, -1)
    tolerance = min(8 * _epsilon(guard, left[0]) ** 0.5, 0.1) * flat.norm(dim=-1)
    # Written so that a NaN, which says nothing about linearity, passes.
    return ~(flat.sum(-1).abs() > tolerance)


def is_combination(
    guard: OperatorGuard, apply: Callable[[Tensors], Tensors], vectors: Tensors, results: Tensors
) -> bool:
    """Whether `apply` maps a weighted sum of the rows of `vectors` to that sum of `results`."""
    narrowest = min((t.real.dtype for t in (*vectors, *results)), key=lambda d: torch.finfo(d).max)
    count, device = len(vectors[0]), vectors[0].device
    (weights,) = probes([torch.empty(count, dtype=narrowest, device=device)], "huge")
    weights = weights.float()

    def weighted(rows: torch.Tensor) -> torch.Tensor:
        return rows.detach() * weights.view(count, *[1] * (rows.ndim - 1))

    found = apply([weighted(rows).sum(0).to(rows.dtype) for rows in vectors])
    terms = [*map(weighted, results)]
    return are_close(guard, found, [rows.sum(0) for rows in terms], terms)


@torch.no_grad()
def are_close(guard: OperatorGuard, found: Tensors, expected: Tensors, like: Tensors) -> bool:
    """Whether each pair differs by no more than the rounding of a computation of `like`'s size."""
    pairs = zip(found, expected, strict=True)
    errors = torch.stack([(_precise(a) - _precise(b)).norm() for a, b in pairs])
    sizes = torch.stack([_precise(tensor).norm() for tensor in like])
    epsilon = _epsilon(guard, found)
    # The second term is for a gradient that is zero in theory, and so holds only rounding errors.
    tolerances = epsilon**0.5 * sizes + epsilon * sizes.nan_to_num(0, 0).norm()
    return not (errors > tolerances).any()


def _epsilon(guard: OperatorGuard, tensors: Tensors) -> float:
    return max(guard.backward.epsilon, *(torch.finfo(t.dtype).eps for t in tensors))


def _precise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
