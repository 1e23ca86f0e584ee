"""Puts the user's objects back after a run of their code that they did not ask for."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from jaxtorch_prim.snapshot.holders import (
    ABSENT,
    Change,
    ClassAttributes,
    Globals,
    Holder,
    holders,
)
from jaxtorch_prim.snapshot.walker import background_frames, is_installed, last_name

_DATA = (torch.Tensor, np.ndarray, numbers.Number, tuple, list, dict)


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
        """Returns what the run has changed, and should not keep."""
        changes = []
        for holder, seen in self._before.values():
            found = holder.changes_since(seen)
            changes += [] if _is_set_up(holder, found) else found
        return [change for change in changes if not _is_another_threads(change)]

    def undo(self) -> None:
        self.undone = self.changes()
        for holder, key, old, _ in self.undone:
            holder.write(key, old)

    def redo(self) -> None:
        """A backward pass that continues the run must find what its forward pass left."""
        self._before = {i: (holder, holder.read()) for i, (holder, _) in self._before.items()}
        for holder, key, _, new in self.undone:
            holder.write(key, new)


def _is_set_up(holder: Holder, changes: list[Change]) -> bool:
    """Whether they are a lazy import or registration, which may be an error to repeat."""
    if not changes or not isinstance(holder, (Globals, ClassAttributes)):
        return False
    were_unset = all(c.old is None or c.old is False or c.old is ABSENT for c in changes)
    values = [change.new for change in changes if change.new is not True]
    if not were_unset or any(isinstance(value, _DATA) for value in values):
        return False
    # A flag on its own is taken for one only in an installed library.
    name = (
        holder.target.get("__name__") if isinstance(holder, Globals) else holder.target.__module__
    )
    return bool(values) or is_installed(name)


def _is_another_threads(change: Change) -> bool:
    """What a loader's thread adds to an object that the code shares with it must stay."""
    name = last_name(change.path)
    for frame in background_frames():
        code = frame.f_code
        if name in (*code.co_names, *code.co_freevars):
            named = {n: frame.f_globals[n] for n in code.co_names if n in frame.f_globals}
            reached = (holder.target for holder in holders(named | dict(frame.f_locals)))
            is_variable = not change.holder.path
            if is_variable or any(target is change.holder.target for target in reached):
                return True
    return False
