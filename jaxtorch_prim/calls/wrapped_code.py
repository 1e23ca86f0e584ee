"""What was given to `make_primitive`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from jaxtorch_prim.calls.signatures import with_entry
from jaxtorch_prim.modules.snapshot import Mode, Snapshot


@dataclasses.dataclass(frozen=True)
class WrappedCode:
    """Pickles hold these fields, by their names."""

    # With a module: the name of its method, or a function that takes it before the arguments.
    function: Callable[..., Any] | str
    module: nn.Module | None
    widen_ints: bool
    mode: Mode
    scan_layers: tuple[str, ...] = ()
    # The weights that a scan has the values of, so that this code may not use them.
    withheld: frozenset[str] = frozenset()


def run_code(function: Any, module: nn.Module | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Takes the function and module of a `WrappedCode`, or copies of them."""
    if module is None:
        return function(*args, **kwargs)
    if isinstance(function, str):
        return getattr(module, function)(*args, **kwargs)
    return function(module, *args, **kwargs)


class Snapshots:
    """A wrapper's latest snapshots, which its calls share until the user changes something."""

    def __init__(self, code: WrappedCode, *, keeps_state: bool) -> None:
        self._code, self._keeps_state = code, keeps_state
        self._latest: dict[tuple[int, ...], Snapshot] = {}

    def current(self, statics: Mapping[str, Any]) -> Snapshot:
        """Returns a snapshot of the code and of these static arguments, as they are now."""
        # A snapshot holds its static arguments, so no other object can have one of these ids.
        key = tuple(map(id, statics.values()))
        snapshot = self._latest.get(key)
        if snapshot is None or snapshot.change() is not None:
            roots = self._code.function, self._code.module, self._code.mode, statics
            snapshot = Snapshot(*roots, keeps_state=self._keeps_state)
            self._latest = with_entry(self._latest, key, snapshot)
        return snapshot
