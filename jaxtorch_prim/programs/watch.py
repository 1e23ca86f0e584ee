"""Notices a change to a tensor that a program reads in place."""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from jaxtorch_prim._compat.torch_tensors import state_reader, storage_id
from jaxtorch_prim.errors import StaleTraceError

_CHANGED = "A weight or captured tensor changed"
# By id, since copying a WeakSet is not safe while another thread adds to it.
_watches: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()


class Watch:
    """Tensors that a program reads but torch owns, and whether they have changed since."""

    def __init__(self) -> None:
        # These are replaced, not updated: another thread may be reading them.
        self._tensors: dict[int, torch.Tensor] = {}
        self._storages: frozenset[int] = frozenset()
        self._states: tuple[tuple[Callable[[], list[int]], list[int]], ...] = ()
        self._slots: tuple[Sequence[Any], ...] = (), (), ()
        self._was_written = False

    def add_captured(self, tensors: Collection[torch.Tensor]) -> None:
        """Those that a run of the code has read."""
        self._add(tensors)

    def _add(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {id(tensor): tensor for tensor in tensors if id(tensor) not in self._tensors}:
            read = state_reader(list(new.values()))
            self._states += ((read, read()),)
            self._tensors = self._tensors | new
            self._storages |= set(map(storage_id, new.values())) - {0}
            _watches[id(self)] = self
            _follow_fused_optimisers()

    def note_writes(self, storages: Iterable[int]) -> None:
        self._was_written |= not self._storages.isdisjoint(storages)

    def add_slots(self, slots: Iterable[tuple[Any, str, torch.Tensor]]) -> None:
        """Also notices when `table[name]` is no longer this tensor."""
        if rows := [*zip(*self._slots, strict=True), *slots]:
            self._slots = tuple(zip(*rows, strict=True))
            self._add(self._slots[2])

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self._tensors.values())

    def change(self) -> str | None:
        """What has changed, as the start of a sentence."""
        if self._was_written:
            return _CHANGED
        for read, seen in self._states:
            if read() != seen:
                return _CHANGED
        tables, names, tensors = self._slots
        try:
            is_replaced = any(map(operator.is_not, map(operator.getitem, tables, names), tensors))
        except (KeyError, AttributeError):  # The second is TorchScript's.
            is_replaced = True
        return _CHANGED if is_replaced else None

    def check(self) -> None:
        if change := self.change():
            raise StaleTraceError(
                f"{change} after this call was traced, and the call is compiled, queued or a "
                "pullback. Pass weights that change as arguments, with f.apply(params, ...), or "
                "trace the caller again after jax.clear_caches()."
            )


@functools.cache
def _follow_fused_optimisers() -> None:
    """Their kernels write to the weights without counting it."""

    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        groups = [group for group in optimiser.param_groups if group.get("fused")]
        stepped = [storage_id(p) for g in groups for p in g["params"] if p.grad is not None]
        for reference in _watches.valuerefs() if stepped else ():
            if (watch := reference()) is not None:
                watch.note_writes(stepped)

    register_optimizer_step_post_hook(after_step)
