"""The kinds of object that code can change in place."""

import collections
import contextlib
import enum
import functools
import pickle
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from jaxtorch_prim.objects.parts import (
    CLASS_OF,
    DICT,
    ITEMS,
    MISSING,
    VALUE,
    Children,
    Field,
    Kind,
    Role,
)

CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)


class Instance(Kind):
    """A container, an object with attributes, or one that is both."""

    is_mutable = True

    def __init__(self, cls: type, has_attributes: bool) -> None:
        self.base: Any = next((base for base in CONTAINERS if issubclass(cls, base)), None)
        self.is_mapping = issubclass(cls, dict)
        self._has_dict = has_attributes and bool(cls.__dictoffset__)
        self._slots = {}
        if has_attributes:
            self._slots = {Field(name, Role.ATTRIBUTE): x for name, x in slots_of(cls).items()}
        # A copy of an object with a finaliser would close what the original has open.
        is_unique = hasattr(cls, "__del__") or issubclass(cls, enum.Enum)
        self._new = None if is_unique and not issubclass(cls, nn.Module) else _allocator(cls)
        self.shows_all_state = self._new is not None

    def children(self, value: Any) -> Children:
        found: Children = {}
        if self.is_mapping:
            found.update(self.base.items(value))
        elif self.base:
            found[ITEMS] = tuple(self.base.__iter__(value))
        if self._has_dict:
            found[CLASS_OF] = type(value)
            found[DICT] = object.__getattribute__(value, "__dict__")
        for key, slot in self._slots.items():
            with contextlib.suppress(AttributeError):  # Not assigned yet.
                found[key] = slot.__get__(value)
        return found

    def view(self, value: Any) -> Any:
        if self._slots:
            return None
        if self.is_mapping:
            return self.base.values(value)
        if self.base is None:
            return ()
        return value if type(value) is self.base else None

    def assign(self, value: Any, key: Any, child: Any) -> None:
        if type(key) is not Field:
            if child is MISSING:
                self.base.pop(value, key, None)
            else:
                self.base.__setitem__(value, key, child)
        elif key is ITEMS:
            self.base.clear(value)
            (set.update if self.base is set else self.base.extend)(value, child)
        elif key is DICT or key is CLASS_OF:
            if object.__getattribute__(value, key.name) is not child:
                object.__setattr__(value, key.name, child)
        elif child is MISSING:
            self._slots[key].__delete__(value)
        else:
            self._slots[key].__set__(value, child)

    def can_copy(self, value: Any) -> bool:
        # An object with no state at all may be a marker, which only its identity tells apart.
        is_marker = self._has_dict and not (self.base or self._slots or vars(value))
        return self._new is not None and not is_marker

    def blank(self, value: Any) -> Any:
        assert self._new is not None
        made = self._new(type(value))
        if self.base is collections.deque:
            collections.deque.__init__(made, (), value.maxlen)
        return made


def slots_of(cls: type) -> dict[str, Any]:
    """Returns the descriptors of the attributes that live outside `__dict__`, by name."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if base is collections.defaultdict or "__slots__" in vars(base):
            members = vars(base).items()
            found.update((name, x) for name, x in members if type(x) is types.MemberDescriptorType)
    return found


def _allocator(cls: type) -> Any:
    """Returns the `__new__` that makes an empty object. None if part of its state is in C."""
    bases = collections.defaultdict, *CONTAINERS, types.SimpleNamespace, object
    base: Any = next(base for base in bases if issubclass(cls, base))
    try:
        base.__new__(cls)
    except TypeError:
        return None
    return base.__new__


class Class(Kind):
    is_mutable = True

    def children(self, value: type) -> Children:
        return vars(value).copy()

    def view(self, value: type) -> Any:
        return vars(value).values()

    def assign(self, value: type, key: str, child: Any) -> None:
        if child is MISSING:
            type.__delattr__(value, key)
        else:
            type.__setattr__(value, key, child)


class Cell(Kind):
    """A variable of a closure."""

    is_mutable = True

    def children(self, value: types.CellType) -> Children:
        try:
            return {VALUE: value.cell_contents}
        except ValueError:  # Not assigned yet.
            return {}

    def reader(self, value: types.CellType) -> Callable[[], Any] | None:
        return functools.partial(getattr, value, "cell_contents") if self.children(value) else None

    def assign(self, value: types.CellType, key: Field, child: Any) -> None:
        if child is MISSING:
            del value.cell_contents
        else:
            value.cell_contents = child

    def can_copy(self, value: Any) -> bool:
        return True

    def blank(self, value: Any) -> types.CellType:
        return types.CellType()


class Global:
    """One global variable. Python has no object for it, as it has a cell for a closure's."""

    __slots__ = "name", "namespace"

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name


class GlobalVariable(Kind):
    is_mutable = True

    def children(self, value: Global) -> Children:
        found = value.namespace.get(value.name, MISSING)
        return {} if found is MISSING else {VALUE: found}

    def reader(self, value: Global) -> Callable[[], Any]:
        return functools.partial(value.namespace.get, value.name, MISSING)

    def assign(self, value: Global, key: Field, child: Any) -> None:
        if child is MISSING:
            value.namespace.pop(value.name, None)
        else:
            value.namespace[value.name] = child

    def can_copy(self, value: Any) -> bool:
        return True


class Array(Kind):
    """A NumPy array, whose bytes are its one part."""

    is_mutable = True

    def children(self, value: np.ndarray) -> Children:
        return {VALUE: value.tobytes()}

    def assign(self, value: np.ndarray, key: Field, child: bytes) -> None:
        value[...] = np.frombuffer(child, value.dtype).reshape(value.shape)

    def can_copy(self, value: np.ndarray) -> bool:
        return value.base is None

    def blank(self, value: np.ndarray) -> np.ndarray:
        return np.empty_like(value)


class Generator(Kind):
    """A random generator of NumPy's or Python's. It is never copied, or its draws would repeat."""

    is_mutable = True

    def children(self, value: Any) -> Children:
        return {VALUE: pickle.dumps(getattr(value, "bit_generator", value).__getstate__())}

    def assign(self, value: Any, key: Field, child: bytes) -> None:
        getattr(value, "bit_generator", value).__setstate__(pickle.loads(child))
