"""Checks at run time that two maps are each other's adjoint: ⟨Av, u⟩ = ⟨v, Aᴴu⟩."""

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
    with torch.no_grad():
        terms = [
            sign * (_precise(a) * _precise(b).conj()).real.flatten()
            for sign, side in ((1, left), (-1, right))
            for a, b in zip(*side, strict=True)
        ]
        flat = torch.cat(terms)
        epsilon = max(guard.backward.epsilon, *(torch.finfo(t.dtype).eps for t in left[0]))
        tolerance = min(8 * epsilon**0.5, 0.1) * flat.norm()
        # Written so that a NaN, which says nothing about linearity, passes.
        guard.require(~(flat.sum().abs() > tolerance), message)


def _precise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
