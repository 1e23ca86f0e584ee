"""Notices a change to a module's plain attributes or hooks, quickly enough for every call."""

import contextlib
import gc
from collections.abc import Callable, Mapping
from typing import Any

from jaxtorch_prim.snapshot.holders import (
    Attributes,
    Change,
    ClassAttributes,
    Globals,
    Holder,
    Items,
    Slots,
    holders,
)
from jaxtorch_prim.snapshot.walker import is_installed

_WATCHED = Holder, Attributes, ClassAttributes, Items, Slots


class AttributeWatch:
    """Covers a module's tree, and the collections, helper objects and hooks that hang on it."""

    def __init__(
        self, roots: Mapping[str, Any], *, keeps_mode: bool, follows_code: bool = False
    ) -> None:
        """With `keeps_mode`, a change between training and evaluation does not count.

        With `follows_code`, it also covers the globals that the user's own functions name.
        """
        found = holders(roots, follows_code=follows_code)
        self._holders = [h for h in found if type(h) in _WATCHED]
        own = [
            h for h in found if type(h) is Globals and not is_installed(h.target.get("__name__"))
        ]
        self._spaces = [holder.target for holder in own for _ in holder.names]
        self._names = [name for holder in own for name in holder.names]
        self._all, self._keeps_mode = [*self._holders, *own], keeps_mode
        self._read()

    def _read(self) -> None:
        self._seen = [holder.read() for holder in self._all]
        filled = [holder for holder in self._holders if type(holder) is Slots or holder.target]
        self._empty = [h.target for h in self._holders if type(h) is not Slots and not h.target]
        self._objects = [_table(holder) for holder in filled if isinstance(holder, Attributes)]
        self._values = gc.get_referents(*self._objects)
        self._globals = [*map(dict.get, self._spaces, self._names)]
        self._collections = [h.target for h in filled if not isinstance(h, Attributes)]
        self._copies = [
            dict(target) if isinstance(target, dict) else target.copy()
            for target in self._collections
        ]

    def change(self, counts: Callable[[Change], bool]) -> str | None:
        """Returns the path of a change that counts, or None."""
        # Equality with a new tensor or array may raise.
        with contextlib.suppress(Exception):
            # No Python runs for each object: `get_referents` lists all the dicts' values at once.
            is_same = gc.get_referents(*self._objects) == self._values
            if is_same and self._names:
                is_same = [*map(dict.get, self._spaces, self._names)] == self._globals
            if is_same and not any(self._empty) and self._collections == self._copies:
                return None
        for holder, seen in zip(self._all, self._seen, strict=True):
            for change in holder.changes_since(seen):
                is_mode = change.key == "training" and isinstance(holder, Attributes)
                if not (is_mode and self._keeps_mode) and counts(change):
                    return change.path
        self._read()
        return None


def _table(holder: Holder) -> object:
    """Returns the object that refers to the values. A class hides its dict behind a proxy."""
    is_class = type(holder) is ClassAttributes
    return gc.get_referents(vars(holder.target))[0] if is_class else holder.target
