"""The places where Python state lives, each read and written as a dict."""

import collections
import contextlib
import pickle
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table, submodule_table
from jaxtorch_prim.snapshot.walker import attributes_of, namespaces, users_classes, walk

# Anything longer is data, and would take too long to copy.
_LONGEST = 100_000
_ATOMS = (bool, int, float, complex, str, bytes)
_SEQUENCES = (list, set, collections.deque)
# Other threads draw from these too, so `tracing/global_generators.py` looks after them.
_GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
ABSENT: Any = object()


class Change(NamedTuple):
    holder: "Holder"
    key: Any
    old: Any
    new: Any

    @property
    def path(self) -> str:
        return self.holder.path_of(self.key)


class Holder:
    """A dict. Its subclasses are the other places that hold state."""

    def __init__(self, path: str, target: Any) -> None:
        self.path, self.target = path, target

    def path_of(self, key: Any) -> str:
        return f"{self.path}[{key!r}]" if type(key) in (int, str) else self.path

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.target))

    def write(self, key: Any, value: Any) -> None:
        """Sets one entry, or removes it if the value is ABSENT."""
        base: Any = (
            collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict
        )
        if value is ABSENT:
            base.pop(self.target, key, None)
        else:
            base.__setitem__(self.target, key, value)

    def changes_since(self, before: Mapping[Any, Any]) -> list[Change]:
        now = self.read()
        pairs = ((k, before.get(k, ABSENT), now.get(k, ABSENT)) for k in {**before, **now})
        return [Change(self, key, old, new) for key, old, new in pairs if not _same(old, new)]


class Attributes(Holder):
    """An object's `__dict__`."""

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}".removeprefix(".")


class ModuleTable(Attributes):
    """A module's parameters, buffers or submodules."""


class Globals(Attributes):
    """Some of the names in a Python module."""

    def __init__(self, path: str, target: dict[str, Any]) -> None:
        super().__init__(path, target)
        self.names: set[str] = set()

    def read(self) -> dict[Any, Any]:
        return {name: self.target[name] for name in self.names if name in self.target}


class ClassAttributes(Attributes):
    def read(self) -> dict[Any, Any]:
        return {name: x for name, x in vars(self.target).copy().items() if name[:2] != "__"}

    def write(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.target, key, value)
        elif key in vars(self.target):
            type.__delattr__(self.target, key)


class Slots(Attributes):
    """The attributes of an object whose class has `__slots__`. A closure's cell is one too."""

    def __init__(self, path: str, target: Any, members: dict[str, Any]) -> None:
        super().__init__(path, target)
        self._members = members

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, member in self._members.items():
            with contextlib.suppress(AttributeError, ValueError):  # Not assigned yet.
                found[name] = member.__get__(self.target)
        return found

    def write(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self._members[key].__set__(self.target, value)
        elif key in self.read():
            self._members[key].__delete__(self.target)


class Items(Holder):
    """A list, set or deque, as one entry."""

    def __init__(self, path: str, target: Any) -> None:
        super().__init__(path, target)
        # A subclass's own methods are the user's code.
        self._base: Any = next(base for base in _SEQUENCES if isinstance(target, base))

    def read(self) -> dict[Any, Any]:
        return {None: tuple(self._base.__iter__(self.target))}

    def write(self, key: Any, value: Any) -> None:
        self._base.clear(self.target)
        (set.update if self._base is set else self._base.extend)(self.target, value)


class Array(Holder):
    def read(self) -> dict[Any, Any]:
        return {None: self.target.tobytes()}

    def write(self, key: Any, value: Any) -> None:
        self.target[...] = np.frombuffer(value, self.target.dtype).reshape(self.target.shape)


class RandomGenerator(Holder):
    """One of NumPy's or Python's, which the user has made."""

    def read(self) -> dict[Any, Any]:
        return {None: pickle.dumps(self.target.__getstate__())}

    def write(self, key: Any, value: Any) -> None:
        self.target.__setstate__(pickle.loads(value))


def holders(roots: Mapping[str, Any], *, follows_code: bool = True) -> list[Holder]:
    """Returns each place within reach of the roots, once."""
    found: dict[int, Holder] = {}
    for path, value in walk(roots, follows_code=follows_code):
        is_module, is_class = issubclass(type(value), nn.Module), issubclass(type(value), type)
        for prefix, part in value.named_modules(prefix=path) if is_module else [(path, value)]:
            for holder in () if is_class else _holders_in(prefix, part):
                found.setdefault(id(holder.target), holder)
            for kind in users_classes(part if is_class else type(part)):
                found.setdefault(id(kind), ClassAttributes(kind.__name__, kind))
        if type(value) is types.FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                contents = vars(types.CellType)["cell_contents"]
                found.setdefault(id(cell), Slots("", cell, {name: contents}))
            for prefix, namespace, names in namespaces(value) if follows_code else ():
                holder = found.setdefault(id(namespace), Globals(prefix, namespace))
                if isinstance(holder, Globals):
                    holder.names.update(name for name in names if not name.startswith("__"))
    return list(found.values())


def _holders_in(path: str, value: Any) -> Iterator[Holder]:
    kind = type(value)
    if issubclass(kind, dict) and dict.__len__(value) <= _LONGEST:
        yield Holder(path, value)
    elif issubclass(kind, _SEQUENCES) and len(value) <= _LONGEST:
        yield Items(path, value)
    elif kind is np.ndarray and 0 < value.size <= _LONGEST and not value.dtype.hasobject:
        yield Array(path, value)
    elif kind in (np.random.Generator, np.random.RandomState, random.Random):
        if value in _GLOBAL_GENERATORS:
            return
        yield RandomGenerator(path, value.bit_generator if kind is np.random.Generator else value)
    if (attributes := attributes_of(value)) is not None and kind is not collections.OrderedDict:
        yield Attributes(path, attributes)
    if issubclass(kind, nn.Module):
        tables = (table(value) for table in (parameter_table, buffer_table, submodule_table))
        # TorchScript keeps its own in C++.
        yield from (ModuleTable(path, table) for table in tables if isinstance(table, dict))
    elif hasattr(kind, "__slots__"):
        members = (item for base in users_classes(kind) for item in vars(base).items())
        yield Slots(
            path, value, {n: m for n, m in members if type(m) is types.MemberDescriptorType}
        )


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return type(old) in _ATOMS and old == new
