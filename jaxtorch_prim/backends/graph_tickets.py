"""Hands a forward graph's values to its backward graph, where XLA cannot hold them.

Their sizes or their number depend on values. So they wait here, as an eager pass's tape does, and
the residual is a ticket. It is only a cache: a backward pass that finds nothing computes them.
"""

import math
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.autograd.tapes import PROCESS_MARK
from jaxtorch_prim.backends.runnable import Part
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import Vmap


class _Kept(NamedTuple):
    parts: list[Part]
    ticket_shape: tuple[int, ...]
    device: torch.device

    def size(self) -> int:
        tensors = leaves([part.kept for part in self.parts], torch.Tensor)
        return sum({storage_id(t): t.untyped_storage().nbytes() for t in tensors}.values())


class GraphTickets:
    """Under `vmap` each row has a ticket. They are good only all together, and in their order.

    A ticket is a mark and a number. An eager pass's mark is positive. These are negative, and
    differ from row to row.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        bare, self._device = program.bare(), device
        self._table, self._position = bare.handover.kept, bare.ticket or 0
        is_forward = None in bare.outputs
        self._shape = (program.outputs if is_forward else program.inputs)[self._position].shape
        self._marks = [~(PROCESS_MARK ^ row) for row in range(math.prod(self._shape[:-1]))]
        options = {"dtype": torch.int32, "device": device}
        pairs = [[mark, 0] for mark in self._marks]
        self._without_number = torch.tensor(pairs, **options).view(self._shape)  # type: ignore[arg-type]
        self._one = torch.tensor([0, 1], **options)  # type: ignore[arg-type]
        self._has_the_same_rows = isinstance(program, Vmap) and self._position in program.batched

    def issue(self, parts: list[Part]) -> torch.Tensor:
        parts = [Part(p.rows, p.wanted, (), p.runnable, p.kept) for p in parts]
        number = self._table.put(_Kept(parts, self._shape, self._device))
        return torch.add(self._without_number, self._one, alpha=number)

    def redeem(self, operands: Tensors) -> list[Part] | None:
        """Returns what the forward pass has kept, or None if it has run the Python."""
        ticket = operands[self._position]
        words = (ticket if ticket.ndim == 1 else ticket.reshape(-1)).tolist()
        if not words or words[0] >= 0:
            return None if words and words[0] else []
        is_whole = words[::2] == self._marks and len(set(words[1::2])) == 1
        kept = self._table.pop(words[1]) if is_whole else None
        if kept is None or (kept.ticket_shape, kept.device) != (self._shape, self._device):
            self._table.note_miss()
            return []
        return [part for part in kept.parts if self._has_the_same_rows or part.rows is None]
