"""The one watch: what has changed in some objects since they were read, and how to put it back."""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxtorch_prim.objects.parts import ATOMS, DICT, ITEMS, MISSING, Children
from jaxtorch_prim.objects.walk import Node

_chained = itertools.chain.from_iterable


class Change(NamedTuple):
    """One part of an object. `old` or `new` is `MISSING` if the part was added or removed."""

    node: Node
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return self.node.path_to(self.key)

    @property
    def appended(self) -> tuple[Any, ...]:
        """The new items, if the change only adds some to the end of a list or a deque."""
        if self.key is not ITEMS or isinstance(self.node.value, set):
            return ()
        count = len(self.old)
        return tuple(self.new[count:]) if _is_same(self.old, self.new[:count]) else ()

    def assign(self, value: Any) -> None:
        self.node.kind.assign(self.node.value, self.key, value)


class Watch:
    """Compares objects with what their nodes hold."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._nodes = [node for node in nodes if node.kind.is_mutable]
        # What the objects held when they were last found unchanged.
        self._views: _Views | None = None

    def changes(self) -> list[Change]:
        views = self._views
        if not self._nodes:
            return []
        if views is not None and views.look_unchanged():
            return _changes_in(views.others) if views.others else []
        # Taken first, or another thread's change could fall between the two.
        views = _Views(self._nodes)
        found = _changes_in(self._nodes)
        if not found:
            self._views = views
        return found

    def accept(self, nodes: Iterable[Node]) -> None:
        """Takes what these objects hold now as unchanged. No other object may have changed."""
        for node in nodes:
            node.children = node.kind.children(node.value)
        if self._views is not None:
            self._views.read()

    def restore(self) -> list[Change]:
        """Puts back what has changed, and returns those changes."""
        changes = self.changes()
        for change in changes:
            change.assign(change.old)
        return changes


class _Views:
    """Compares most objects at once, in C. Calls often look for a change, and seldom find one."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        # The objects that Python has to compare one by one.
        self.others: list[Node] = []
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._readers: list[Any] = []
        self._key_views: list[Any] = []
        self._instances: list[Any] = []
        for node in nodes:
            self._add(node)
        self._classes = [*map(type, self._instances)]
        self._sizes = [*map(len, self._filled)]
        self.read()

    def _add(self, node: Node) -> None:
        kind, value = node.kind, node.value
        view = kind.view(value)
        if view is None and (reader := kind.reader(value)):
            self._readers.append(reader)
        elif view is None:
            self.others.append(node)
        elif view:
            self._filled.append(view)
            if isinstance(value, dict) and node.key is not DICT:
                self._key_views.append(dict.keys(value))
        elif view != ():
            # A container's own truth is quicker to find than its view's.
            self._empty.append(value if type(value) in (dict, collections.OrderedDict) else view)
        if DICT in node.children:
            self._instances.append(value)

    def read(self) -> None:
        self._items = [*_chained(self._filled), *map(operator.call, self._readers)]
        self._keys = [*_chained(self._key_views)]

    def look_unchanged(self) -> bool:
        items = itertools.chain(_chained(self._filled), map(operator.call, self._readers))
        try:
            return not (
                any(self._empty)
                or [*map(len, self._filled)] != self._sizes
                or any(map(operator.is_not, items, self._items))
                or any(map(operator.is_not, _chained(self._key_views), self._keys))
                or [*map(type, self._instances)] != self._classes
            )
        except ValueError:  # A closure's variable has been deleted.
            return False


def _changes_in(nodes: Iterable[Node]) -> list[Change]:
    found = []
    for node in nodes:
        now = node.kind.children(node.value)
        if not _hold_the_same_objects(node.children, now):
            found += _differences(node, now)
    return found


def _hold_the_same_objects(before: Children, now: Children) -> bool:
    if len(before) != len(now):
        return False
    return not before or (
        all(map(operator.is_, before.values(), now.values()))
        and all(map(operator.is_, before, now))
    )


def _differences(node: Node, now: Children) -> list[Change]:
    before, found = node.children, []
    for key in before | now:
        old, new = before.get(key, MISSING), now.get(key, MISSING)
        if (node.names is None or key in node.names) and not _is_same(old, new):
            found.append(Change(node, key, old, new))
    if not found and node.names is None and list(before) != list(now):
        # Only the order has changed. To take each entry out and put it back restores that.
        for key, child in before.items():
            found += Change(node, key, MISSING, child), Change(node, key, child, MISSING)
    return found


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    # By their text, since 0.0 equals -0.0 and NaN equals nothing.
    return repr(old) == repr(new) if type(old) is float else type(old) in ATOMS and old == new
