"""Autograd's graphs of real tensors, kept from an eager forward pass for its backward pass.

The forward pass gives JAX a ticket as its residual. The tapes are a cache: a backward pass that
finds none for its ticket runs the forward pass again.
"""

import dataclasses
import itertools
import secrets
import threading
import weakref
from typing import Any

import torch

from jaxtorch_prim._compat.torch_tensors import saved_tensors, storage_id
from jaxtorch_prim.autograd.pullback import autograd_nodes
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.guard.unwatched import Loan, Unwatched

# For all waiting tapes together, apart from the newest.
MOST_BYTES = 1 << 30

PROCESS_MARK = 1 + secrets.randbelow(2**31 - 1)
_NODE_BYTES = 1 << 10
_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Tape:
    """All of its memory is torch's."""

    # By their positions among the call's inputs.
    leaves: dict[int, torch.Tensor]
    outputs: Tensors
    # A hook or a checkpoint may use the module again in the backward pass.
    loan: Loan | None
    device: torch.device
    # These are the user's, and live on without the tape.
    captured: Tensors
    has_hooks: bool

    def resume(self, guard: Unwatched) -> None:
        """Leaves the guard as if its own run had made this tape."""
        guard.end_loan()
        guard.loan = self.loan
        guard.has_hooks |= self.has_hooks

    def size(self) -> int:
        nodes = autograd_nodes(self.outputs)
        saved = (tensor for node in nodes for tensor in saved_tensors(node))
        whole = {storage_id(t): t for t in (*self.leaves.values(), *self.outputs, *saved)}
        own = whole.keys() - {0, *map(storage_id, self.captured)}
        fixed = _NODE_BYTES * len(nodes) + (self.loan.size if self.loan else 0)
        return fixed + sum(whole[storage].untyped_storage().nbytes() for storage in own)


class Tapes:
    """The tapes of one forward program.

    It has room for none at first, and for one more after each backward pass that missed its tape.
    So pullbacks that are never called cost no memory, and a `scan` gets the room that it uses.
    """

    def __init__(self, room: int = 0) -> None:
        self._waiting: dict[int, Any] = {}
        self._room = room
        # How many forward passes have lost their tapes, and not yet been missed.
        self._lost = 0

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def keep(self, tape: Tape | None, device: torch.device) -> torch.Tensor:
        """Returns the ticket. None stands for a forward pass that made no tape."""
        return torch.tensor([PROCESS_MARK, self.put(tape)], dtype=torch.int32, device=device)

    def put(self, tape: Any) -> int:
        """Returns the number to `pop` it by. It may be any object with a `size` in bytes."""
        number = next(_numbers) % 2**31
        with _budget.lock:
            self._lost += tape is None
            if tape is not None:
                if len(self._waiting) >= self._room:
                    self._lost += 1
                    self._remove(next(iter(self._waiting)))
                _budget.add(self, number)
                self._waiting[number] = tape
        return number

    def pop(self, number: int) -> Any:
        with _budget.lock:
            return self._remove(number)

    def take(self, ticket: torch.Tensor) -> Tape | None:
        mark, number = ticket.tolist()
        tape = self.pop(number) if mark == PROCESS_MARK else None
        return tape if tape is not None and tape.device == ticket.device else None

    def note_miss(self) -> None:
        """Follows a backward pass that had no tape, and has run the forward pass with success."""
        with _budget.lock:
            if self._lost:
                self._lost -= 1
                self._room += 1

    def _remove(self, number: int) -> Tape | None:
        _budget.forget(number)
        return self._waiting.pop(number, None)


class _Budget:
    """Drops the oldest tapes of all programs. It measures one only when a newer one joins it."""

    def __init__(self) -> None:
        # Reentrant, since freeing a tape can run any of the user's code.
        self.lock = threading.RLock()
        self._entries: dict[int, tuple[weakref.ref[Tapes], int]] = {}
        self._newest: tuple[weakref.ref[Tapes], int] | None = None
        self._total = 0

    def add(self, owner: Tapes, number: int) -> None:
        previous, self._newest = self._newest, (weakref.ref(owner), number)
        tapes = previous and previous[0]()
        if previous and tapes and (tape := tapes._waiting.get(previous[1])):
            size = tape.size()
            self._entries[previous[1]] = previous[0], size
            self._total += size
        while self._total > MOST_BYTES:
            oldest = next(iter(self._entries))
            if tapes := self._entries[oldest][0]():
                tapes._remove(oldest)
            self.forget(oldest)

    def forget(self, number: int) -> None:
        self._total -= self._entries.pop(number, (None, 0))[1]


_budget = _Budget()
