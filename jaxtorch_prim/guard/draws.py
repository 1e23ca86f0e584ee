"""Numbers the random draws of a call, so that each can be seeded from the key and its number."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import MissingKeyError
from jaxtorch_prim.ir.draws import borrowed_generators, global_generator

_MARKER_SEED = 0x6A61_7874_6F72_6368


def missing_key(op: OpOverload) -> MissingKeyError:
    return MissingKeyError(
        f"The torch code draws random numbers ({op}), so it needs a key. Pass "
        "rng=jax.random.key(...). If it draws only to fill a cache, as a sampler with no seed "
        "does, call it once in torch first."
    )


class DrawCounter:
    """Numbers the draws of one call."""

    def __init__(self) -> None:
        self.marked = False
        self.steered = False
        # Where the markers had got to, for a recording that is continued later.
        self._paused: torch.Tensor | None = None
        self.restart()

    def restart(self) -> None:
        self._numbers: dict[Any, int] = {}

    @contextlib.contextmanager
    def marking(self, device: torch.device) -> Iterator[None]:
        """Lets code that rewinds torch's CPU generator, as checkpointing does, rewind the count.

        Each draw then takes a marker from that generator, and equal markers get equal numbers.
        """
        with borrowed_generators(device):
            generators = torch.default_generator, global_generator(device)
            for generator in generators:
                generator.manual_seed(_MARKER_SEED)
            if self._paused is not None:
                torch.default_generator.set_state(self._paused)
            self.marked = True
            try:
                yield
            finally:
                self._paused = torch.default_generator.get_state()
                self.steered |= any(g.initial_seed() != _MARKER_SEED for g in generators)

    def next(self, device: torch.device) -> int | None:
        """The next draw's number. None if the code has chosen a seed of its own."""
        if self.marked and global_generator(device).initial_seed() != _MARKER_SEED:
            self.steered = True
            return None
        count = len(self._numbers)
        marker = int(torch.randint(2**62, ())) if self.marked else count
        self.steered |= marker in self._numbers
        return self._numbers.setdefault(marker, count)
