"""What a suite hands to the harness."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

DEVICE = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")

OURS = "jaxtorch_prim"
EAGER = f"{OURS}, eager backend"
INDUCTOR = f"{OURS}, inductor backend"
FASTEST = f"{OURS}, fastest backend"
XLA = f"{OURS}, xla backend"
PLAIN = "plain PyTorch"
TORCH_COMPILE = "torch.compile"
TORCH_FUNC = "torch.func"
# Minutes of compilation, which a quick run leaves out.
SLOW_TO_SET_UP = (FASTEST, INDUCTOR, TORCH_COMPILE)

Run = Callable[[], Any]


class Unavailable(Exception):
    """A contender that cannot be set up here. The message says why."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A bound on a contender's time, or peak memory, divided by ours."""

    contender: str
    at_least: float
    # The earlier case that the contender ran in, if it is not this one.
    case: str | None = None
    # Which of our contenders it is about.
    of: str = OURS
    # Seconds added to the contender's time.
    slack: float = 0
    memory: bool = False
    # With a name, the bound is on the geometric mean of all the targets that have that name.
    mean: str | None = None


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
    tolerance: float | Callable[[], float] = 1e-4
    # No further round starts after so long.
    seconds: float = 120
    # For one point of a curve: the curve's name, what its axis counts, and the count.
    point: tuple[str, str, int] | None = None
    # Whether a full run on a CPU gives each contender a process of its own.
    is_apart: bool = False


@dataclasses.dataclass(frozen=True)
class Check:
    """Figures that are taken once, and their bound."""

    name: str
    count: Callable[[], Mapping[str, float]]
    at_most: float = 0


class Compiled:
    """A jitted call, which waits for its results."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.jitted, self.args = jax.jit(function), args

    def __call__(self) -> Any:
        return jax.block_until_ready(self.jitted(*self.args))


def compiled(function: Callable[..., Any], *args: Any) -> Run:
    return Compiled(function, *args)


def as_array(tensor: torch.Tensor) -> jax.Array:
    """A copy made through NumPy, so independent of the code being measured."""
    return jax.numpy.array(tensor.detach().cpu().numpy())
