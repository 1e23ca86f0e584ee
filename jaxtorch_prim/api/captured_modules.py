"""Finds the modules that code reaches without being given them by `make_primitive`."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

# The search goes breadth first, and what it meets may be a whole data set.
_MOST_OBJECTS = 10_000
_MOST_ITEMS = 1_000
_LEAVES = (type(None), int, float, str, type, types.ModuleType)
# Their objects hold none of the user's modules for the code to run.
_FRAMEWORKS = frozenset({"torch", "numpy", "jax", "jaxlib", "jaxtorch_prim"})
# Nor does their code name any.
_LIBRARIES = _FRAMEWORKS | sys.stdlib_module_names


def captured_modules(roots: Iterable[Any], wrapped: nn.Module | None) -> Iterator[nn.Module]:
    """Those that these objects lead to, or the code and attributes of the wrapped module do."""
    found: dict[int, Any] = {}
    queue: list[Any] = [wrapped, *roots]
    budget = _MOST_OBJECTS
    for value in queue:
        kind = type(value)
        if id(value) in found or issubclass(kind, _LEAVES):
            continue
        if issubclass(kind, nn.Module):
            if value is not wrapped:
                yield value
            parts = {id(part): part for part in value.modules() if id(part) not in found}
            found |= parts
            queue += (held for part in parts.values() for held in _held_by(part))
        elif budget:
            found[id(value)], budget = value, budget - 1
            queue += _held_by(value)


def _held_by(value: Any) -> Iterable[Any]:
    """Runs none of the user's code, such as a property."""
    kind = type(value)
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is types.FunctionType:
        return _held_by_function(value)
    if kind in (list, tuple, dict):
        return [*itertools.islice(value.values() if kind is dict else value, _MOST_ITEMS)]
    return () if _package(kind.__module__) in _FRAMEWORKS else _held_by_object(value)


def _held_by_object(value: Any) -> Iterator[Any]:
    with contextlib.suppress(AttributeError):
        yield from [*object.__getattribute__(value, "__dict__").values()]
    for kind in type(value).__mro__:
        if _package(kind.__module__) not in _LIBRARIES:
            yield from [item for item in vars(kind).values() if type(item) is types.FunctionType]


def _held_by_function(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if _package(function.__globals__.get("__name__")) not in _LIBRARIES:
        yield from map(function.__globals__.get, _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    """Those in its comprehensions and inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
