"""Reads and writes the state of any Python object, and runs none of its class's own code.

That code expects tensors, and in JAX the object holds arrays, tracers or placeholders.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from jaxtorch_prim.objects.mutable import slots_of

# Their objects are loggers, paths, meshes and the like, which are the same on both sides.
_OPAQUE_PACKAGES = {"jax", "jaxlib", "numpy", "jaxtorch_prim", *sys.stdlib_module_names}
_OPAQUE_PACKAGES -= {"argparse", "collections", "types", "abc"}
_BASES = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)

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


_slots = _cached(slots_of)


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
