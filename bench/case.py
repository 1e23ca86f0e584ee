"""What a suite hands to the harness."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

DEVICE = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")

OURS = "jaxtorch_prim"
EAGER = f"{OURS}, eager backend"
PLAIN = "plain PyTorch"

Run = Callable[[], Any]


class Unavailable(Exception):
    """A contender that cannot be set up here. The message says why."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on a contender's time divided by ours."""

    contender: str
    at_least: float
    # The earlier case that the contender ran in, if it is not this one.
    case: str | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work, done in several ways."""

    name: str
    # Each sets its contender up, untimed. The first one's result is the reference.
    contenders: Mapping[str, Callable[[], Run]]
    # How many calls one run makes. Times are for one call.
    calls: int = 1
    targets: tuple[Target, ...] = ()
    # The largest error allowed, as a share of an array's largest value.
    tolerance: float = 1e-4


@dataclasses.dataclass(frozen=True)
class Check:
    """Counts that must be zero."""

    name: str
    count: Callable[[], Mapping[str, int]]


def compiled(function: Callable[..., Any], *args: Any) -> Run:
    jitted = jax.jit(function)
    return lambda: jax.block_until_ready(jitted(*args))


def as_array(tensor: torch.Tensor) -> jax.Array:
    """A copy made through NumPy, so independent of the code being measured."""
    return jax.numpy.array(tensor.detach().cpu().numpy())
