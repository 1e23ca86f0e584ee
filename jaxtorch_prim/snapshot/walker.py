"""The one walk over what the user's code can reach: attributes, items, closures and globals."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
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


Named = Iterable[tuple[str, Any]]


def walk(
    roots: Mapping[str, Any], *, limit: int = _MOST_OBJECTS, follows_code: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yields each object once, with its path. Of a tree of modules, it yields only the top one.

    It runs none of the user's code, such as a property. Without `follows_code`, it looks neither
    into modules nor into functions.
    """
    found: dict[int, Any] = {}
    queue = list(roots.items())
    for path, value in queue:
        kind = type(value)
        if id(value) in found or issubclass(kind, _LEAVES):
            continue
        if issubclass(kind, nn.Module):
            parts = value.named_modules(prefix=path) if follows_code else []
        elif limit:
            parts, limit = [(path, value)], limit - 1
        else:
            continue
        yield path, value
        for prefix, part in parts:
            if id(part) not in found:
                found[id(part)] = part
                queue += _held_by(prefix, part, follows_code)


def _held_by(path: str, value: Any, follows_code: bool) -> Named:
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else enumerate(value)
        first = itertools.islice(items, _MOST_ITEMS)
        return [
            (f"{path}[{k!r}]" if type(k) in (int, str) else f"{path}[...]", x) for k, x in first
        ]
    if kind is functools.partial:
        return (path, value.func), (f"{path}.args", value.args), *value.keywords.items()
    if kind is types.MethodType:
        return (path, value.__func__), ("self", value.__self__)
    if kind is types.FunctionType:
        return _held_by_function(value) if follows_code else ()
    return () if _package(kind.__module__) in _FRAMEWORKS else _held_by_object(path, value)


def _held_by_object(path: str, value: Any) -> Named:
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from [(f"{path}.{name}", item) for name, item in attributes.items()]
    for kind in type(value).__mro__:
        if _package(kind.__module__) not in _LIBRARIES:
            yield from [item for item in vars(kind).items() if type(item[1]) is types.FunctionType]


def _held_by_function(function: types.FunctionType) -> Named:
    """Each is named as the function's code names it."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if _package(function.__globals__.get("__name__")) not in _LIBRARIES:
        yield from ((name, function.__globals__.get(name)) for name in _names(code))


def _names(code: types.CodeType) -> Iterator[str]:
    """Yields the global names that the code uses, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
