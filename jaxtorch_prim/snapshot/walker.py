"""The one walk over what the user's code can reach: attributes, items, closures and globals."""

import collections
import contextlib
import dis
import functools
import itertools
import re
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
_LEAVES = (type(None), int, float, str, types.ModuleType)
COLLECTIONS = (dict, list, tuple, set, collections.deque)
_PLAIN = {*COLLECTIONS, collections.OrderedDict}
# Their code names none of the user's objects, and their objects hold none for the code to use.
_LIBRARIES = {"torch", "numpy", "jax", "jaxlib", "jaxtorch_prim", *sys.stdlib_module_names}
# But these packages' objects are there to hold the user's.
_NAMESPACES = ("types", "argparse", "collections", "functools", "torch.distributions")

Named = Iterable[tuple[str, Any]]


def walk(roots: Mapping[str, Any], *, follows_code: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields each object once, with its path. Of a tree of modules, it yields only the top one.

    It runs none of the user's code, such as a property. With `follows_code`, it looks beyond
    a function's closure into its globals, and into the classes that it meets.
    """
    found: dict[int, Any] = {}
    queue, limit = list(roots.items()), _MOST_OBJECTS
    for path, value in queue:
        kind = type(value)
        if id(value) in found or issubclass(kind, _LEAVES):
            continue
        if issubclass(kind, type):
            found[id(value)] = value
            if follows_code and limit and users_classes(value):
                limit -= 1
                yield path, value
                queue += _held_by_class(value)
            continue
        if kind in _PLAIN and not value:
            # Each module has a dozen empty tables of hooks.
            found[id(value)] = value
            yield path, value
            continue
        if issubclass(kind, nn.Module):
            parts = value.named_modules(prefix=path)
        elif limit:
            parts, limit = [(path, value)], limit - 1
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
    package = str((value if type(value) is types.FunctionType else type(value)).__module__)
    is_users = not _is_library(package) or package.startswith(_NAMESPACES)
    with contextlib.suppress(AttributeError):
        if is_users or issubclass(type(value), nn.Module):
            return object.__getattribute__(value, "__dict__")
    return None


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


def code_names(code: types.CodeType) -> Iterator[str]:
    """Yields the attributes and globals that it uses, and its strings, which `getattr` may."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_names(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@functools.lru_cache(maxsize=_MOST_OBJECTS)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """Returns those of `code_names` that may be globals: `self.model` names no global `model`."""
    instructions = dis.get_instructions(code)
    names = {i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS"))}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _global_names(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)


def namespaces(function: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """Yields the globals of a user's function and of the modules that it names, with its names."""
    if _is_library(function.__globals__.get("__name__")):
        return
    names = [*dict.fromkeys(code_names(function.__code__))]
    found = [("", function.__globals__)]
    if is_installed(function.__globals__.get("__name__")):
        # Its imports lead to whole libraries, and to none of the user's objects.
        yield "", function.__globals__, names
        return
    candidates = [*_closure(function)]
    own = [name for name in names if name in _global_names(function.__code__)]
    for prefix, namespace in found:
        used = names if prefix else own
        yield prefix, namespace, used
        candidates += ((f"{prefix}.{name}", namespace.get(name)) for name in used)
        for path, module in candidates:
            if not issubclass(type(module), types.ModuleType):
                continue
            members = module.__dict__
            is_new = all(members is not known for _, known in found[1:])
            if is_new and not _is_library(members.get("__name__")):
                found.append((path.removeprefix("."), members))
        candidates.clear()


def names_in_use(roots: Mapping[str, Any], in_torch: bool) -> set[str]:
    """Returns the names that the functions within reach use, constructors aside.

    With `in_torch`, the methods of torch's own layers count too.
    """
    found = [value for _, value in walk(roots)]
    modules = (value for value in found if in_torch and issubclass(type(value), nn.Module))
    kinds = {base for module in modules for part in module.modules() for base in type(part).__mro__}
    found += (member for kind in kinds for member in vars(kind).values())
    functions = (f for f in found if type(f) is types.FunctionType and f.__name__ != "__init__")
    users = (f for f in functions if in_torch or not _is_library(f.__globals__.get("__name__")))
    return {name for function in users for name in code_names(function.__code__)}


def background_frames() -> Iterator[types.FrameType]:
    """Yields the frames of the user's functions that background threads are running."""
    for thread, top in sys._current_frames().items():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
        # A thread that is inside this package, as the present one is, runs wrapped code.
        if thread != threading.main_thread().ident and "jaxtorch_prim" not in packages:
            yield from (
                f for f, name in zip(frames, packages, strict=True) if name not in _LIBRARIES
            )


def last_name(path: str) -> str:
    """Returns the attribute or variable that a path ends in, without its subscripts."""
    return re.sub(r"\[.*?\]", "", path).rpartition(".")[2]


def _held_by(path: str, value: Any, follows_code: bool) -> Named:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _held_by_function(value, follows_code)
    elif kind is functools.partial:
        yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
    elif kind is types.MethodType:
        yield from ((path, value.__func__), ("self", value.__self__))
    elif kind in (staticmethod, classmethod):
        yield path, value.__func__
    elif kind is property:
        yield from ((path, value.fget), (path, value.fset))
    elif kind is functools.cached_property:
        yield path, value.func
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


def _held_by_function(function: types.FunctionType, follows_code: bool) -> Named:
    """Yields a function's closure values, defaults and globals, with their names."""
    code = function.__code__
    yield from _closure(function)
    positional = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for prefix, namespace, names in namespaces(function) if follows_code else ():
        follows_classes = not is_installed(function.__globals__.get("__name__"))
        for name in names:
            value = namespace.get(name)
            if name[:2] != "__" and (follows_classes or not issubclass(type(value), type)):
                yield f"{prefix}.{name}".removeprefix("."), value


def _closure(function: types.FunctionType) -> Named:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents


def is_installed(module_name: object) -> bool:
    """Whether a Python module belongs to an installed package, and not to the user's project."""
    module = sys.modules.get(str(module_name))
    return "-packages" in str(getattr(module, "__dict__", {}).get("__file__"))


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
