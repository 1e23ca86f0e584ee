"""What is left of an argument or result when its arrays are taken out. It can be hashed."""

import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxtorch_prim.errors import InvalidTypeError
from jaxtorch_prim.objects import instances
from jaxtorch_prim.objects.instances import Attribute

Path = tuple[Hashable, ...]
Build = Callable[[Any, Sequence[Any], Sequence[Any]], Any]

_UNPICKLABLE = pickle.PicklingError, TypeError, AttributeError, RuntimeError


class Branch(NamedTuple):
    """A container without its contents. With no `build`, it is an object, filled by attribute."""

    build: Build | None
    kind: Any
    keys: tuple[Any, ...]
    # The keys 1 and True are equal, but torch code can tell them apart.
    key_types: tuple[type, ...]
    children: tuple[Any, ...]


class Alias(NamedTuple):
    """An object that came earlier in the same outer object, such as a parent."""

    path: Path


class StaticValue:
    """A value that is equal only to one of the same type: 1, 1.0 and True all differ."""

    def __init__(self, value: Any, path: Path) -> None:
        self.value = value
        self._is_pickled = False
        try:
            self._key = type(value), _spelling(value)
            self._hash = hash(self._key)
        except TypeError:
            self._is_pickled = True
            self._key = type(value), _pickled(value, path)
            self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticValue) or self._key != other._key:
            return False
        # A trace holds on to its own object, which the user may have changed since.
        is_other_object = self._is_pickled and self.value is not other.value
        return not is_other_object or pickle.dumps(self.value) == pickle.dumps(other.value)

    def __repr__(self) -> str:
        return repr(self.value)


class StaticPart(StaticValue):
    """An object without tensors inside one that has some. Each call may make its own like it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticPart) or type(self.value) is not type(other.value):
            return False
        try:
            # One with no state may be a marker, which only its identity tells from another.
            return self.value is other.value or (
                bool(instances.contents(self.value))
                and pickle.dumps(self.value) == pickle.dumps(other.value)
            )
        except _UNPICKLABLE:
            return False


# A leaf is None.
Skeleton = Branch | Alias | StaticValue | None


def _spelling(value: Any) -> Any:
    # Numbers by their text, since 0.0 equals -0.0 and NaN equals nothing.
    if isinstance(value, (float, complex, np.inexact)):
        return repr(value)
    if isinstance(value, frozenset):
        return frozenset((type(item), _spelling(item)) for item in value)
    if type(value) is weakref.ref:
        return id(value())
    return id(value) if isinstance(value, torch.Tensor) else value


def _pickled(value: Any, path: Path) -> bytes:
    try:
        return pickle.dumps(value)
    except _UNPICKLABLE as error:
        raise InvalidTypeError(
            f"{show(path)} is a {type(value).__name__}: no array, so it is static, but it can be "
            "neither hashed nor pickled. Make it hashable, or close over it."
        ) from error


def show(path: Path) -> str:
    steps = (f".{key}" if type(key) is Attribute else f"[{key!r}]" for key in path[1:])
    return str(path[0]) + "".join(steps)


def unflatten(skeleton: Skeleton, leaves: Iterator[Any]) -> Any:
    return _rebuilt(skeleton, leaves, (), None)


def _rebuilt(node: Skeleton, leaves: Iterator[Any], path: Path, made: Any) -> Any:
    """Inside an object, `made` has the objects so far, by their paths from the outermost."""
    if node is None:
        return next(leaves)
    if isinstance(node, StaticValue):
        return node.value
    if isinstance(node, Alias):
        return made[node.path]
    if node.build is None:
        made, path = ({}, ()) if made is None else (made, path)
        made[path] = instances.blank(node.kind)
    pairs = zip(node.keys, node.children, strict=True)
    items = [_rebuilt(child, leaves, (*path, key), made) for key, child in pairs]
    if node.build is None:
        return instances.filled(made[path], node.keys, items)
    return node.build(node.kind, node.keys, items)


def with_statics(skeleton: Skeleton, convert: Callable[[Any], Any]) -> Skeleton:
    """Returns the skeleton with `convert(value)` in place of each static value."""
    if isinstance(skeleton, Branch):
        children = tuple(with_statics(child, convert) for child in skeleton.children)
        return skeleton._replace(children=children)
    if (
        not isinstance(skeleton, StaticValue)
        or (value := convert(skeleton.value)) is skeleton.value
    ):
        return skeleton
    return StaticPart(value) if type(skeleton) is StaticPart else StaticValue(value, ("",))


def static_nodes(skeleton: Skeleton, path: Path) -> Iterator[tuple[Path, StaticValue]]:
    if isinstance(skeleton, StaticValue) and skeleton.value is not None:
        yield path, skeleton
    elif isinstance(skeleton, Branch):
        for key, child in zip(skeleton.keys, skeleton.children, strict=True):
            yield from static_nodes(child, (*path, key))
