"""Gives a model's random state back to it when `torch.utils.checkpoint` calls it again.

A checkpoint restores torch's generator for its second run, and knows nothing of a model's own keys.
So each call inside one draws a ticket from that generator, and the second run draws the same.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from jaxtorch_prim._compat.exchange import hidden_from_dynamo
from jaxtorch_prim._compat.torch_tensors import backward_id
from jaxtorch_prim.errors import UnsupportedCodeError

_MOST_TICKETS = 4096

# From the model's tensors to its result, and the new values of those that it has changed.
Call = Callable[[list[torch.Tensor]], tuple[Any, dict[int, torch.Tensor]]]


class RandomState:
    """`positions` are those of the keys and their counters, among the model's tensors."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._positions = positions
        self._earlier: dict[int, dict[int, torch.Tensor]] = {}

    @hidden_from_dynamo
    def run(self, call: Call, tensors: list[torch.Tensor]) -> tuple[Any, dict[int, torch.Tensor]]:
        """Makes the call. A second run starts from the first one's state, and keeps none."""
        if not self._positions or not _is_checkpointed():
            return call(tensors)
        ticket = int(torch.randint(2**62, (), device="cpu"))
        if backward_id() < 0:
            self._remember(ticket, tensors)
            return call(tensors)
        earlier = self._earlier.get(ticket, {})
        result, changed = call([earlier.get(i, tensor) for i, tensor in enumerate(tensors)])
        if not earlier and not changed.keys().isdisjoint(self._positions):
            raise UnsupportedCodeError(
                "A checkpoint calls this model again, and the random state of its first call is "
                "unknown. Leave preserve_rng_state on, and run the backward pass within "
                f"{_MOST_TICKETS} calls."
            )
        return result, {i: value for i, value in changed.items() if i not in earlier}

    def _remember(self, ticket: int, tensors: list[torch.Tensor]) -> None:
        self._earlier.pop(ticket, None)
        self._earlier[ticket] = {i: tensors[i].clone() for i in self._positions}
        if len(self._earlier) > _MOST_TICKETS:
            del self._earlier[next(iter(self._earlier))]


def _is_checkpointed() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals is vars(torch.utils.checkpoint) for frame, _ in frames)
