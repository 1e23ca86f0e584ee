"""What becomes of the changes that the code makes to Python objects, when it really runs.

Logs reach the user's objects, and in a direct call counters do too. Any other change may be a cache
of something that depends on the call's weights, so it ends with the call. What tells a counter from
a cached integer is that it changes in the next call as well, which a trace can show.
"""

import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jaxtorch_prim.errors import StaleTraceError
from jaxtorch_prim.guard.undo import without_set_up
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.copying import Copy
from jaxtorch_prim.objects.parts import DICT, ITEMS, MISSING
from jaxtorch_prim.objects.walk import reachable
from jaxtorch_prim.objects.watch import Change, Watch


class LeftState(Exception):
    """A direct call has changed more than counters and logs. Only a trace can tell if it may."""


class SideEffects:
    """Looks after the user's objects around each run of one call's Python.

    A copy shares with the user whatever belongs to a class or to another Python module. A compiled
    caller cannot keep those values, so it refuses to run its Python once the user has changed one.
    """

    def __init__(self, snapshot: Snapshot, *, gives_weights: bool) -> None:
        self._snapshot, self._shared = snapshot, snapshot.shared_watch
        self._has_module, self._gives_weights = snapshot.module is not None, gives_weights
        # The paths that the code changed in its runs ahead of time, which were then checked.
        self.harmless: frozenset[str] = frozenset()
        # Those of them that change in every call.
        self.moving: frozenset[str] = frozenset()
        # The paths that a compiled call has changed first, until a check has passed them.
        self.suspect: frozenset[str] = frozenset()
        self._is_vetted = self.has_changed_state = False

    def vetted_by(self, traced: "SideEffects") -> None:
        """Lets direct calls make the changes that a trace of the same call has found harmless."""
        self.harmless |= traced.harmless
        self.moving, self._is_vetted = traced.moving, True

    def begin(self, is_direct: bool) -> Watch:
        """Returns a watch on the shared objects, for `end`."""
        # A direct call has just checked its snapshot.
        if not is_direct and self._shared.changes():
            self._refuse_new_settings(self._snapshot.shared_watch.changes())
            self._shared = Watch(node.read_again(node.value) for node in self._snapshot.shared)
        return self._shared

    def unseen(self, changes: list[Change], is_direct: bool) -> frozenset[str]:
        """Returns the paths of the changes that would be dropped, and that no check has covered."""
        if is_direct and (not self._is_vetted or self._is_as_in_torch(changes)):
            return frozenset()
        paths = frozenset(change.path for change in changes if not change.appended)
        # A new entry's number may differ in each run, as that of a hook does.
        numbered = [c.path for c in changes if c.old is MISSING and type(c.key) is int]
        tables = _tables(self.harmless) - _tables(self.suspect) if numbered else set()
        covered = {path for path in numbered if _tables([path]) <= tables}
        return paths - self.harmless - covered | paths & self.suspect

    def end(self, watch: Watch, copy: Copy, changes: list[Change], is_direct: bool) -> list[Change]:
        """Takes the code's changes to the copy, and returns those that the snapshot has too."""
        shared = watch.changes()
        if not (changes or shared):
            return []
        shared = without_set_up(shared)
        is_as_in_torch = self._is_as_in_torch([*changes, *shared])
        if is_direct and not (self._is_vetted or is_as_in_torch):
            _undo(shared)
            raise LeftState
        if not is_direct:
            self.harmless |= {change.path for change in shared if _is_filled(change)}
            self._refuse_new_settings(shared)
        own = [c for c in shared if c.path in self.harmless and c.node.kind is not kinds.GENERATOR]
        if self._has_module and any(_holds_tensors(change.new) for change in own):
            _undo(own)
        if not is_direct:
            changes = changes if self._are_logs(changes) else []
        elif not is_as_in_torch:
            changes = [c for c in changes if c.path in self.moving and _is_bookkeeping(c)]
        self.has_changed_state = True
        # No trace can depend on a counter that one has found harmless.
        may_follow = is_direct and not (is_as_in_torch and self._snapshot.is_traced)
        if not (changes and may_follow and all(map(_moves_one_integer, changes))):
            write_back(copy, changes)
            return []
        originals = copy.originals()
        with self._snapshot.following([originals[id(change.node.value)] for change in changes]):
            write_back(copy, changes)
        return changes

    def _is_as_in_torch(self, changes: list[Change]) -> bool:
        """Whether plain PyTorch would have made the same changes, and they can all be kept."""
        return not self._gives_weights and all(map(_is_plain, changes))

    def _are_logs(self, changes: list[Change]) -> bool:
        """A compiled call's copy counts from the same number each time, so only logs matter."""
        is_append = all(change.appended for change in changes)
        return is_append and (not self._has_module or all(map(_is_bookkeeping, changes)))

    def _refuse_new_settings(self, changes: Iterable[Change]) -> None:
        for change in without_set_up(list(changes)):
            if change.path not in self.harmless and self._is_setting(change):
                raise StaleTraceError(
                    f"'{change.path}' has changed since this call was traced, and the call must "
                    "now run its Python. A class leads to that value, by an attribute or a "
                    "method's global, or else another Python module does, so the call could not "
                    "keep the old one. Keep the value on the module or pass it as an argument, or "
                    "trace the caller again after jax.clear_caches()."
                )

    def _is_setting(self, change: Change) -> bool:
        node, names = change.node, self._snapshot.walk.names
        if isinstance(node.value, set) or node.kind is kinds.GENERATOR:
            return False
        # The code takes other entries by their names, as from a script's `args`, and not this one.
        is_unnamed = type(change.key) is str and change.key not in names
        if is_unnamed and not names.isdisjoint(node.children):
            return False
        if not _is_filled(change):
            return True
        # Libraries fill their caches at any time, but seldom with plain numbers.
        values = change.appended or (change.new,)
        is_new_entry = change.old is MISSING and type(change.key) is not str
        return not is_new_entry and all(type(value) in (int, float) for value in values)


def _is_filled(change: Change) -> bool:
    """Whether it only adds something, or replaces None."""
    return change.old is MISSING or change.old is None or bool(change.appended)


def _is_bookkeeping(change: Change) -> bool:
    """Whether it moves integers, or appends something that is no tensor to a list."""
    return _is_count(change) or (bool(change.appended) and not _holds_tensors(change.appended))


def _is_plain(change: Change) -> bool:
    """Whether it is bookkeeping in a place that was there before, if only on the class."""
    old, node = change.old, change.node
    if old is MISSING and node.key is DICT and node.parent is not None:
        old = inspect.getattr_static(type(node.parent.value), change.key, MISSING)
    return _is_bookkeeping(change._replace(old=old)) and old is not MISSING


def _tables(paths: Iterable[str]) -> set[str]:
    """Returns the paths of the containers that hold these entries."""
    return {path.rpartition("[")[0] for path in paths}


def _moves_one_integer(change: Change) -> bool:
    return type(change.old) is type(change.new) is int and change.node.kind is not kinds.GLOBAL


def _is_count(change: Change) -> bool:
    """Whether it changes only integers."""
    if change.key is not ITEMS:
        return type(change.new) is int and (change.old is MISSING or type(change.old) is int)
    pairs = itertools.zip_longest(change.old, change.new)
    return all(old is new or type(old) is type(new) is int for old, new in pairs)


def _undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.assign(change.old)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(item, torch.Tensor) for item in reachable(value))


def write_back(copy: Copy, changes: Sequence[Change]) -> None:
    """Makes the same changes to the objects that were copied, which may have moved on since."""
    if not changes:
        return
    originals = copy.originals()

    def original(value: Any) -> Any:
        return originals.get(id(value), value)

    for change in changes:
        kind, target = change.node.kind, original(change.node.value)
        new = original(change.new)
        if change.appended:
            kind.base.extend(target, map(original, change.appended))  # type: ignore[attr-defined]
        elif change.key is ITEMS:
            kind.assign(target, ITEMS, tuple(map(original, new)))
        else:
            kind.assign(target, original(change.key), new)
