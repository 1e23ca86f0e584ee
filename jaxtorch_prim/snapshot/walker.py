"""The one walk over what the user's code can reach: attributes, items, closures and globals."""

import collections
import contextlib
import functools
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

# The search goes breadth first, and what it meets may be a whole data set.
_MOST_OBJECTS = 10_000
_MOST_ITEMS = 1_000
_LEAVES = (type(None), int, float, str, type, types.ModuleType)
COLLECTIONS = (dict, list, tuple, set, collections.deque)
_PLAIN = {*COLLECTIONS, collections.OrderedDict}
# Their code names none of the user's objects, and their objects hold none for the code to use.
_LIBRARIES = {"torch", "numpy", "jax", "jaxlib", "jaxtorch_prim", *sys.stdlib_module_names}
# But these packages' objects are there to hold the user's.
_NAMESPACES = ("types", "argparse", "collections", "functools", "torch.distributions")

Named = Iterable[tuple[str, Any]]


def walk(roots: Mapping[str, Any], *, follows_code: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields each object once, with its path. Of a tree of modules, it yields only the top one.

    It runs none of the user's code, such as a property. With `follows_code`, it looks into
    functions too, and into the methods of the objects that it meets.
    """
    found: dict[int, Any] = {}
    queue, limit = list(roots.items()), _MOST_OBJECTS
    for path, value in queue:
        kind = type(value)
        if id(value) in found or issubclass(kind, _LEAVES):
            continue
        if issubclass(kind, nn.Module):
            parts = value.named_modules(prefix=path)
        elif limit:
            # Each module has a dozen empty tables of hooks.
            parts, limit = [(path, value)], limit - (kind not in _PLAIN or bool(value))
        else:
            continue
        yield path, value
        for prefix, part in parts:
            if id(part) not in found:
                found[id(part)] = part
                queue += _held_by(prefix, part, follows_code)
                if follows_code and id(type(part)) not in found:
                    found[id(type(part))] = type(part)
                    queue += _held_by_class(type(part))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns the object's own `__dict__`, or None if it has none or is a library's."""
    package = str(type(value).__module__)
    is_users = not _is_library(package) or package.startswith(_NAMESPACES)
    with contextlib.suppress(AttributeError):
        if is_users or issubclass(type(value), nn.Module):
            return object.__getattribute__(value, "__dict__")
    return None


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


def global_names(function: types.FunctionType) -> list[str]:
    """Returns the names that a function of the user's may read or set in its module."""

    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from names(constant)

    return [] if _is_library(function.__globals__.get("__name__")) else [*names(function.__code__)]


def names_in_use_by_other_threads() -> set[str]:
    """Returns the names in the user's functions that background threads are running."""
    names: set[str] = set()
    for thread, top in sys._current_frames().items():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
        # A thread that is inside this package, as the present one is, runs wrapped code.
        if thread != threading.main_thread().ident and "jaxtorch_prim" not in packages:
            for frame, package in zip(frames, packages, strict=True):
                if package not in _LIBRARIES:
                    names.update(frame.f_code.co_names, frame.f_code.co_freevars)
    return names


def _held_by(path: str, value: Any, follows_code: bool) -> Named:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _held_by_function(value) if follows_code else ()
    elif kind is functools.partial:
        yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
    elif kind is types.MethodType:
        yield from ((path, value.__func__), ("self", value.__self__)) if follows_code else ()
    elif base := next((base for base in COLLECTIONS if issubclass(kind, base)), None):
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, item in list(itertools.islice(items, _MOST_ITEMS)):
            yield f"{path}[{key!r}]" if type(key) in (int, str) else f"{path}[...]", item
    if kind not in _PLAIN:
        attributes = list((attributes_of(value) or {}).items())
        yield from ((f"{path}.{name}", x) for name, x in attributes if type(x) not in _LEAVES)


def _held_by_class(kind: type) -> Named:
    for base in users_classes(kind):
        for name, member in list(vars(base).items()):
            if not name.startswith("__") or type(member) is types.FunctionType:
                yield f"{base.__name__}.{name}", member


def _held_by_function(function: types.FunctionType) -> Named:
    """Yields a function's closure values, defaults and globals, with their names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from ((name, function.__globals__.get(name)) for name in global_names(function))


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
