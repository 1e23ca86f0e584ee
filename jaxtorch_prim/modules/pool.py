"""Private copies that serve one unwatched call after another.

To copy a module costs more than a small call. So a copy is kept, gets each call's weights, and is
put back as it was if the call has changed it.
"""

import sys
import weakref
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_tensors import (
    autograd_state,
    copy_all,
    gradient_hooks,
    mark_as_parameter,
    state_reader,
    storage_id,
    unbatched,
    with_counted_data,
)
from jaxtorch_prim.guard.unwatched import Unwatched
from jaxtorch_prim.ir.layouts import in_format_of
from jaxtorch_prim.modules.absent import Absent, values_of
from jaxtorch_prim.modules.private_copy import COPIED_BYTES, Binding, Named, PrivateCopy
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import PARAMETER, Slot
from jaxtorch_prim.objects.watch import Change, Watch

# A gradient through a long `scan` borrows a copy for each step. They then wait for the next one.
_MOST_IDLE_BYTES = 256 << 20
_BYTES_PER_OBJECT = 512


class Pool:
    """The idle copies of one snapshot, for calls that pass the same weights in the same dtypes."""

    def __init__(self, snapshot: Snapshot, binding: Binding) -> None:
        self._snapshot, self._binding = snapshot, binding
        self._idle: dict[Hashable, list[Loan]] = {}
        self._needs_watching = False

    def lend(self, guard: Unwatched, given: Named) -> "Loan":
        if self._needs_watching:
            raise guard.give_up()
        key = guard.device, guard.borrows_inputs, guard.differentiated, guard.shields_memory
        idle = self._idle.setdefault(key, [])
        try:
            loan = idle.pop()
        except IndexError:
            loan = None
        if loan is None or loan.revision != self._snapshot.revision or loan.is_referred_to():
            revision = self._snapshot.revision
            loan = Loan(PrivateCopy(self._snapshot, self._binding), idle, guard, given)
            loan.revision = revision
            # Some branch might read a weight that was replaced, which only a guard can see.
            if any(map(guard.forbids, self._snapshot.unredirected_tensors())):
                self._needs_watching = True
                raise guard.give_up()
        else:
            loan.begin(guard, given)
        guard.loan = loan
        return loan


class Loan:
    """A private copy, and what it takes to use it again. Each weight is of one of three sorts.

    A *resident* weight is the copy's own tensor, which is filled for each call. A *placed* one is a
    new tensor in each call. A *shared* one is a large weight of the user's module.
    """

    def __init__(
        self, copy: PrivateCopy, home: list["Loan"], guard: Unwatched, given: Named
    ) -> None:
        self.copy, self._home, self._guard = copy, home, guard
        # That of the snapshot, when this was a true copy of it.
        self.revision = -1
        # The copies of the weights that the guard is to differentiate.
        self.leaves: Named = {}
        # For each resident weight, the module's own values, or None if each call gives them.
        self._sources: dict[str, torch.Tensor | None] = {}
        self._placed: list[Slot] = []
        # The guard learns from this what is forbidden, and the stand-ins for absent weights stay.
        copy.bind(guard, given)
        resident, shared = self._sorted_weights(given)
        copy.place(resident | self._originals())
        self._targets = [tensor.detach() for tensor in resident.values()]
        self._kept = [*resident.values(), *shared]
        self._read_kept = state_reader(self._kept)
        self._autograd = [*map(autograd_state, self._kept)]
        # The memory that a later call will overwrite or read.
        self.storages = set(map(storage_id, self._kept))
        nodes = copy.objects.nodes()
        self.size = sum(target.nbytes for target in self._targets) + _BYTES_PER_OBJECT * len(nodes)
        holders = copy.objects.holders(copy.snapshot.places)
        self._holders = [node for node in nodes if id(node.value) in holders]
        self._base_watch = Watch(nodes)
        # Now, since the watch takes references to the objects when it first compares them.
        self._base_watch.changes()
        # A module's own `train` may compute something from the weights, so it runs in each call.
        trains = (getattr(part.train, "__func__", None) for part in copy.parts)
        has_own_train = any(train is not nn.Module.train for train in trains)
        self._sets_mode = isinstance(copy.snapshot.mode, bool) and has_own_train
        self._lasting = [*copy.parts, *resident.values()]
        del resident, shared, nodes
        self._references = -1
        self._start(given)

    def _sorted_weights(self, given: Named) -> tuple[Named, list[torch.Tensor]]:
        """Returns the resident weights and the shared ones, and notes the placed ones."""
        copy, guard, room = self.copy, self._guard, COPIED_BYTES
        resident, shared = {}, []
        for name, slot in copy.snapshot.weights.items():
            bound = copy.tensors[name]
            is_leaf = name in guard.differentiated
            is_fixed = name not in copy.binding.writable
            is_fixed = is_fixed and not (is_leaf and gradient_hooks(slot.tensor))
            # A tensor that is given and not borrowed is the call's own, and may have a history.
            may_reside = is_fixed and (name not in given or guard.borrows_inputs)
            if (
                may_reside
                and bound is not slot.tensor
                and _is_plain(bound)
                and bound.nbytes <= room
            ):
                room -= bound.nbytes
                own = None if name in given else values_of(slot.tensor).detach()
                tensor = bound.detach().clone().requires_grad_(is_leaf)
                resident[name] = with_counted_data(copy.like_original(guard, slot, tensor))
                self._sources[name] = own
                if is_leaf:
                    self.leaves[name] = resident[name]
            elif name in given:
                self._placed.append(slot)
            elif bound is not slot.tensor and not isinstance(bound, Absent):
                shared.append(with_counted_data(bound))
        return resident, shared

    def _originals(self) -> Named:
        """These fill the places between calls, so that an idle copy keeps no call's weights."""
        return {slot.name: slot.tensor for slot in self._placed}

    def _placed_tensor(self, slot: Slot, given: torch.Tensor) -> torch.Tensor:
        guard = self._guard
        if slot.name in guard.differentiated:
            given = in_format_of(slot.tensor, given).clone().requires_grad_()
            self.leaves[slot.name] = given
        elif not given.requires_grad:
            return with_counted_data(self.copy.prepared(guard, slot, given))
        given = in_format_of(slot.tensor, given)
        if slot.name in self.copy.binding.writable:
            return given.clone()
        if slot.kind == PARAMETER and not (vars(slot.tensor) or gradient_hooks(slot.tensor)):
            mark_as_parameter(given)
            return with_counted_data(given)
        return with_counted_data(self.copy.like_original(guard, slot, given))

    def _count_references(self) -> int:
        parts = self._lasting
        return sum(map(sys.getrefcount, parts)) + sum(map(weakref.getweakrefcount, parts))

    def is_referred_to(self) -> bool:
        """Whether the code has kept a part of this copy, as a cache keyed by a layer does."""
        return self._count_references() > self._references

    def begin(self, guard: Unwatched, given: Named) -> None:
        """Takes another call's weights."""
        self._guard = guard
        if self._targets:
            sources = [given[name] if own is None else own for name, own in self._sources.items()]
            copy_all(self._targets, sources)
        self._start(given)

    def _start(self, given: Named) -> None:
        if self._references < 0:
            self._references = self._count_references()
        self._read_placed: Any = list
        if self._placed:
            placed = {s.name: self._placed_tensor(s, given[s.name]) for s in self._placed}
            self._place(placed)
            writable = self.copy.binding.writable
            fixed = [unbatched(tensor) for name, tensor in placed.items() if name not in writable]
            self._read_placed = state_reader(fixed)
        self._versions = self._read_kept(), self._read_placed()
        self._watch, self._is_changed = self._base_watch, True
        if self._sets_mode:
            self.copy.set_mode()
            self._watch = Watch(self.copy.objects.nodes())

    def _place(self, tensors: Named) -> None:
        self.copy.place(tensors)
        self._base_watch.accept(self._holders)

    def finish(self, scratch: Collection[str]) -> tuple[Named, list[Change]]:
        """Returns the new state, and what else the code has changed in the copy."""
        if (self._read_kept(), self._read_placed()) != self._versions:
            raise self._guard.give_up()
        changes, state = self._watch.changes(), {}
        if changes or self.copy.binding.state_names:
            state = self.copy.finish(scratch)[1]
            changes = changes and self._watch.changes()
        self._is_changed = bool(changes) or self._sets_mode
        return state, changes

    def keep(self, changes: list[Change]) -> None:
        """Takes all of the call's changes as its own, since the snapshot has taken them in."""
        if not self._sets_mode and self.copy.snapshot.revision == self.revision + 1:
            self._base_watch.accept(change.node for change in changes)
            self.revision, self._is_changed = self.revision + 1, False

    def give_back(self) -> None:
        """Returns it to the pool, unless the call has changed what cannot be put back."""
        guard = self._guard
        del self._guard, self._watch, self._read_placed
        if self.copy.snapshot.scripted or [*map(autograd_state, self._kept)] != self._autograd:
            return
        # A backward pass may have run since `finish`.
        if self._is_changed or guard.tracked or self.leaves:
            self._base_watch.restore()
        if self._placed:
            self._place(self._originals())
            self.leaves = {name: x for name, x in self.leaves.items() if name in self._sources}
        if len(self._home) * self.size < _MOST_IDLE_BYTES:
            self._home.append(self)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense
