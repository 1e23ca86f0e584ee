"""Puts the user's objects back after a run of their code that they did not ask for."""

import collections
import gc
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jaxtorch_prim._compat.torch_fakes import has_null_storage
from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_tensors import FakeTensor, holds_own_memory
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.parts import MISSING
from jaxtorch_prim.objects.walk import Node, Walk, reachable
from jaxtorch_prim.objects.watch import Change, Watch

_DATA = (torch.Tensor, np.ndarray, numbers.Number, tuple, list, dict)


class UndoLog:
    """For one run ahead of time, which may be paused and continued.

    A compiled call may record too, while the user's own thread goes on and makes changes of its
    own. Such a run is not ahead of time. It takes back only the changes that hold fake tensors.
    """

    def __init__(self, *, is_ahead: bool = True) -> None:
        self.is_ahead = is_ahead
        # The objects that the run shares with the user, by their ids.
        self._nodes: dict[int, Node] = {}
        self._watches: list[Watch] = []
        self.walks: list[Walk] = []
        self._undone: list[Change] = []
        # Each tensor within reach, and a second one on its memory.
        self._memory: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # What the code has changed, in those objects and in private copies.
        self.changes: list[Change] = []

    def cover(self, walk: Walk, nodes: Sequence[Node]) -> None:
        """Notes the present state of these nodes of the walk, unless they are covered already."""
        self.walks.append(walk)
        with no_dispatch_modes():
            for tensor in walk.values(torch.Tensor):
                if id(tensor) not in self._memory and _has_plain_memory(tensor):
                    self._memory[id(tensor)] = tensor, tensor.data
        new = {id(node.value): node for node in nodes if id(node.value) not in self._nodes}
        if new:
            self._nodes |= new
            self._watches.append(Watch(node.read_again(node.value) for node in new.values()))

    def give_memory_back(self) -> bool:
        """Undoes `tensor.data = traced`, which leaves a tensor with none. Says if there was one."""
        emptied = [pair for pair in self._memory.values() if has_null_storage(pair[0])]
        for tensor, data in emptied:
            tensor.data = data
        return bool(emptied)

    def undo(self) -> None:
        changes = [change for watch in self._watches for change in watch.changes()]
        self._undone = without_set_up(changes)
        if not self.is_ahead:
            self._undone = [c for c in changes if _has_fake_tensors(c.appended or c.new)]
        for change in self._undone:
            change.assign(change.old)
        for node in self._nodes.values():
            if node.kind is kinds.MEMOISED and _has_fake_tensors(gc.get_referents(node.value)):
                node.value.cache_clear()

    def redo(self) -> None:
        """A backward pass that continues the run must find what its forward pass left."""
        if self._nodes:
            self._watches = [Watch(node.read_again(node.value) for node in self._nodes.values())]
        for change in reversed(self._undone):
            change.assign(change.new)


def without_set_up(changes: Sequence[Change]) -> list[Change]:
    """Leaves out lazy imports and registrations, which may be an error to repeat.

    They give an unset global or class attribute an object that is no data, and may raise a flag.
    """
    by_owner = collections.defaultdict(list)
    for change in changes:
        value = change.node.value
        by_owner[id(value.namespace if change.node.kind is kinds.GLOBAL else value)].append(change)
    others = [group for group in by_owner.values() if not all(map(_is_set_up, group))]
    if others:
        # A flag alone may say that one of those others has been made.
        others += (x for x in by_owner.values() if all(c.new is True and _is_set_up(c) for c in x))
    return [change for group in others for change in group]


def _is_set_up(change: Change) -> bool:
    was_unset = change.old is None or change.old is False or change.old is MISSING
    if change.node.kind not in (kinds.GLOBAL, kinds.CLASS) or not was_unset:
        return False
    return change.new is True or not (
        isinstance(change.new, _DATA) or _has_fake_tensors(change.new)
    )


def _has_plain_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and holds_own_memory(tensor) and not has_null_storage(tensor)


def _has_fake_tensors(value: Any) -> bool:
    return any(isinstance(item, FakeTensor) for item in reachable(value))
