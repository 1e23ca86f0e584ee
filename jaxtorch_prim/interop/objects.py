"""Reads and writes the state of any Python object, and runs none of its class's own code.

That code expects tensors, and in JAX the object holds arrays, tracers or placeholders.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

# Their objects are loggers, paths, meshes and the like, which are the same on both sides.
_OPAQUE_PACKAGES = {"jax", "jaxlib", "numpy", "jaxtorch_prim", *sys.stdlib_module_names}
_OPAQUE_PACKAGES -= {"argparse", "collections", "types", "abc"}
_BASES = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)
_COLLECTIONS = (list, tuple, collections.deque)
_ATOMS = frozenset({type(None), bool, int, float, str})
# A search for tensors runs on every call, and what it meets may be a whole vocabulary.
_MOST_ITEMS, _MOST_OBJECTS = 256, 4096

F = TypeVar("F", bound=Callable[..., Any])


def _cached(function: F) -> F:
    return cast(F, functools.lru_cache(maxsize=4096)(function))


class Attribute(str):
    """The name of an attribute, as opposed to the key of an item."""

    __slots__ = ()


class Bundle(types.SimpleNamespace):
    """Takes tensors and static values through a call together, as any object does."""


@_cached
def base_of(kind: type) -> Any:
    """Returns the built-in class that makes such objects. None if they cannot be copied."""
    is_foreign = str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES and kind is not Bundle
    # A copy of an object with a finaliser would close what the original has open.
    is_unique = issubclass(kind, (enum.Enum, type, torch.Tensor)) or hasattr(kind, "__del__")
    if (is_foreign or is_unique) and not dataclasses.is_dataclass(kind):
        return None
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    if issubclass(kind, collections.defaultdict):
        return None
    try:
        base.__new__(kind)
    except TypeError:  # Part of its state is in C.
        return None
    return base


@_cached
def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return {n: m for n, m in members if type(m) is types.MemberDescriptorType and n[:2] != "__"}


def contents(value: Any) -> list[tuple[Any, Any]]:
    """Returns its items, if it is a dict or list, and then its attributes."""
    base, attributes = base_of(type(value)), {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, member in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # Not assigned yet.
            attributes[name] = member.__get__(value)
    items = base.items(value) if issubclass(base, dict) else ()
    items = enumerate(list.__iter__(value)) if base is list else items
    return [*items, *((Attribute(name), item) for name, item in attributes.items())]


def blank(kind: Any) -> Any:
    return base_of(kind).__new__(kind)


def filled(made: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    base, slots = base_of(type(made)), _slots(type(made))
    for key, item in zip(keys, items, strict=True):
        if type(key) is not Attribute:
            list.append(made, item) if base is list else base.__setitem__(made, key, item)
        elif key in slots:
            slots[key].__set__(made, item)
        else:
            object.__getattribute__(made, "__dict__")[str(key)] = item
    return made


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, reachable(value)))


def reachable(value: Any) -> Iterator[Any]:
    """Yields it, and its attributes and items at any depth, outside modules."""
    queue, seen = [value], set()
    for item in itertools.islice(queue, _MOST_OBJECTS):
        yield item
        if id(item) in seen or isinstance(item, torch.nn.Module):
            continue
        seen.add(id(item))
        parts: Any = ()
        if base_of(type(item)):
            parts = (part for _, part in contents(item))
        elif isinstance(item, dict):
            parts = item.values()
        elif isinstance(item, _COLLECTIONS):
            parts = item
        queue += (x for x in itertools.islice(parts, _MOST_ITEMS) if type(x) not in _ATOMS)
