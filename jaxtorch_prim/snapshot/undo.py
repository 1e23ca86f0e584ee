"""Puts the user's objects back after a run of their code that they did not ask for."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from jaxtorch_prim.snapshot.holders import (
    ABSENT,
    Change,
    ClassAttributes,
    Globals,
    Holder,
    holders,
)
from jaxtorch_prim.snapshot.walker import names_in_use_by_other_threads


class UndoLog:
    """For one run, which may be paused and continued."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[Holder, dict[Any, Any]]] = {}
        # What the run had changed when it was last undone.
        self.undone: list[Change] = []

    def cover(self, roots: Mapping[str, Any]) -> None:
        """Notes the state of whatever is within reach of the roots, and is not yet covered."""
        for holder in holders(roots):
            if id(holder.target) not in self._before:
                self._before[id(holder.target)] = holder, holder.read()

    def changes(self) -> list[Change]:
        found = (c for holder, seen in self._before.values() for c in holder.changes_since(seen))
        changes = [change for change in found if not _is_set_up(change)]
        # What a loader's thread adds to an object that the code shares with it must stay.
        others = names_in_use_by_other_threads() if changes else ()
        return [change for change in changes if _last_name(change.path) not in others]

    def undo(self) -> None:
        self.undone = self.changes()
        for holder, key, old, _ in self.undone:
            holder.write(key, old)

    def redo(self) -> None:
        """A backward pass that continues the run must find what its forward pass left."""
        self._before = {i: (holder, holder.read()) for i, (holder, _) in self._before.items()}
        for holder, key, _, new in self.undone:
            holder.write(key, new)


def _last_name(path: str) -> str:
    return re.sub(r"\[.*?\]", "", path).rpartition(".")[2]


def _is_set_up(change: Change) -> bool:
    """Whether it is a lazy import or registration, which may be an error to repeat."""
    was_unset = change.old is None or change.old is False or change.old is ABSENT
    is_shared = isinstance(change.holder, (Globals, ClassAttributes))
    return is_shared and was_unset and not isinstance(change.new, (torch.Tensor, tuple, list, dict))
