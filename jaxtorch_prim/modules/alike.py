"""How two modules differ, where one's code is to run on the other's weights."""

import functools
from collections.abc import Iterator

from torch import nn

from jaxtorch_prim._compat.torch_modules import (
    MODULE_TABLES,
    buffer_table,
    parameter_table,
    submodule_table,
)
from jaxtorch_prim._compat.torch_tensors import gradient_hooks
from jaxtorch_prim.modules import weights
from jaxtorch_prim.objects.comparing import Difference, first_difference
from jaxtorch_prim.objects.parts import MISSING

_EMPTY = nn.Module()
_TABLES = {"children": submodule_table, "parameters": parameter_table, "buffers": buffer_table}


class Outline:
    """A module's parts and weights, by name."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = dict(module.named_modules())
        self._weights = {slot.name: slot for slot in weights.slots(module)}

    @functools.cached_property
    def _structure(self) -> dict[str, object]:
        found: dict[str, object] = {name: type(part) for name, part in self._parts.items()}
        for name, slot in self._weights.items():
            found[name] = f"a {slot.kind} of {slot.tensor.dtype}{list(slot.tensor.shape)}"
            for position, hook in enumerate(gradient_hooks(slot.tensor)):
                found[f"{name}.gradient_hooks[{position}]"] = hook
        return found | dict(self._tables())

    def _tables(self) -> Iterator[tuple[str, str]]:
        """Lists each part's members in order. One that has several names also shows its first."""
        firsts = {id(slot.tensor): name for name, slot in self._weights.items()}
        firsts |= {id(part): name for name, part in self._parts.items()}
        for path, part in self._parts.items():
            prefix = f"{path}." if path else ""
            for kind, table_of in _TABLES.items():
                members = [(n, firsts[id(x)]) for n, x in table_of(part).items() if x is not None]
                shown = (n if first == prefix + n else f"{n}={first}" for n, first in members)
                yield f"{prefix}{kind}()", f"[{', '.join(shown)}]"

    def other_structure(self, other: "Outline") -> Difference | None:
        """Compares their parts' classes and order, and their weights' types and gradient hooks."""
        ours, theirs = self._structure, other._structure
        if ours == theirs:
            return None
        matched = self._matched(other)
        for name in ours | theirs:
            a, b = ours.get(name, MISSING), theirs.get(name, MISSING)
            if first_difference(a, b, name, matched):
                return Difference(name, a, b)
        return None

    def other_attributes(self, other: "Outline") -> Iterator[tuple[str, str, Difference]]:
        """Yields each part and attribute that differs. The two must have the same structure."""
        matched = self._matched(other)
        for path, part in self._parts.items():
            ours, theirs = vars(part), vars(other._parts[path])
            for name in ours | theirs:
                a, b = ours.get(name, MISSING), theirs.get(name, MISSING)
                # Most are the same number, or an empty table of hooks.
                is_empty = isinstance(a, (dict, set)) and type(a) is type(b) and not (a or b)
                if a is b or is_empty or name in MODULE_TABLES:
                    continue
                if found := first_difference(a, b, f"{path}.{name}", matched):
                    yield path, name, found

    def other_weight_attributes(self, other: "Outline") -> Iterator[tuple[str, Difference]]:
        """Yields each attribute that differs on a weight. The two must have the same structure."""
        matched = self._matched(other)
        for path, slot in self._weights.items():
            ours, theirs = vars(slot.tensor), vars(other._weights[path].tensor)
            for name in ours | theirs:
                a, b = ours.get(name, MISSING), theirs.get(name, MISSING)
                if found := first_difference(a, b, f"{path}.{name}", matched):
                    yield name, found

    def other_attribute(self, other: "Outline", path: str, name: str) -> Difference | None:
        """Compares one attribute of one part, which they need not have."""
        a, b = (vars(x._parts.get(path, _EMPTY)).get(name, MISSING) for x in (self, other))
        return None if a is b else first_difference(a, b, f"{path}.{name}", self._matched(other))

    def _matched(self, other: "Outline") -> set[tuple[int, int]]:
        """What stands at the same place in both counts as alike, since a hook may hold it."""
        pairs = {(id(part), id(other._parts.get(name))) for name, part in self._parts.items()}
        for name in self._weights.keys() & other._weights.keys():
            pairs.add((id(self._weights[name].tensor), id(other._weights[name].tensor)))
        return pairs
