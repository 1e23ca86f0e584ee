"""The wrappers of one module. What one leaves on it is dropped, so no other may read that."""

import weakref
from typing import Any

from jaxtorch_prim.calls.python_state import Traced, check_across_wrappers
from jaxtorch_prim.calls.wrapped_code import WrappedCode

_Writers = weakref.WeakValueDictionary[int, "Sibling"]

# By the id of the module.
_groups: "weakref.WeakValueDictionary[int, _Writers]" = weakref.WeakValueDictionary()


class Sibling:
    """One wrapper's place among them. The stages of a scan have checks of their own."""

    def __init__(self, code: WrappedCode) -> None:
        self._function: Any = code.function
        # Those of them that have changed the module.
        self._writers: _Writers = weakref.WeakValueDictionary()
        if code.module is not None and not code.withheld:
            self._writers = _groups.setdefault(id(code.module), self._writers)
        self._latest: Traced | None = None

    def note_change(self, traced: Traced) -> None:
        self._latest = traced
        self._writers[id(self)] = self

    def writers(self) -> list["Sibling"]:
        """Returns those that run another function, and have changed the module."""
        alive = [reference() for reference in self._writers.valuerefs()]
        return [other for other in alive if other and other._function != self._function]

    def check(self, traced: Traced, checked: "weakref.WeakSet[Sibling]") -> None:
        """Raises if the call reads what one of them leaves, unless that one is `checked`."""
        for writer in self.writers():
            if writer._latest and writer not in checked:
                check_across_wrappers(traced, writer._latest)
                checked.add(writer)
