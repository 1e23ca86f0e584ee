"""Which kind each Python object is of, and which objects are not looked into at all."""

import collections
import functools
import random
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import is_scripted_class
from jaxtorch_prim.objects import immutable, mutable
from jaxtorch_prim.objects.mutable import CONTAINERS, Global, Instance
from jaxtorch_prim.objects.parts import (
    ATOMS,
    Children,
    Kind,
)

# A container with more items than this is data. It is not looked into, copied or watched.
MOST_ITEMS = 100_000

# Their code names none of the user's objects, and their objects hold none for that code to use.
# Triton's kernels, SymPy's expressions and progress bars keep state that is not the user's.
_OPAQUE_PACKAGES = frozenset(
    {"torch", "triton", "sympy", "tqdm", "numpy", "jax", "jaxlib", "jaxtorch_prim"}
    | sys.stdlib_module_names
)
# But the objects of these modules exist to hold the user's.
_OPEN_MODULES = (
    "argparse",
    "collections",
    "types",
    "weakref",
    "_weakrefset",
    "torch.distributions",
    "torch.nn",
    "torch.utils.hooks",
)
_JAX_SIDE = "jax.", "jaxtorch_prim."
GLOBAL_GENERATOR_OBJECTS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


CLASS, FUNCTION, GENERATOR, GLOBAL = (
    mutable.Class(),
    immutable.Function(),
    mutable.Generator(),
    mutable.GlobalVariable(),
)
MEMOISED = immutable.Wrapper("__wrapped__")
# These have no parts of their own. A walk goes on from a Python module by the names in the code.
TENSOR, PYTHON_MODULE = Kind(), Kind()
ARRAY, _OBJECT_ARRAY = mutable.Array(), immutable.ObjectArray()
_BUILTIN_METHOD = immutable.BuiltinMethod()

_BY_CLASS: dict[Any, Kind] = {
    types.FunctionType: FUNCTION,
    types.MethodType: immutable.Method(),
    types.BuiltinMethodType: _BUILTIN_METHOD,
    types.MethodWrapperType: _BUILTIN_METHOD,
    types.MappingProxyType: immutable.DictView(types.MappingProxyType),
    **{
        type(make(cls())): immutable.DictView(make)
        for cls in (dict, collections.OrderedDict)
        for make in (cls.keys, cls.values, cls.items)
    },
    types.CellType: mutable.Cell(),
    functools.partial: immutable.Partial(),
    Global: GLOBAL,
    np.ndarray: ARRAY,
    np.random.Generator: GENERATOR,
    np.random.RandomState: GENERATOR,
    random.Random: GENERATOR,
    weakref.ProxyType: immutable.WeakProxy(),
    weakref.CallableProxyType: immutable.WeakProxy(),
    staticmethod: immutable.Wrapper("__func__"),
    classmethod: immutable.Wrapper("__func__"),
    property: immutable.Wrapper("fget", "fset"),
    functools.cached_property: immutable.Wrapper("func"),
    type(functools.cache(len)): MEMOISED,
}
_BY_BASE: dict[type, Kind] = {
    torch.Tensor: TENSOR,
    type: CLASS,
    types.ModuleType: PYTHON_MODULE,
    tuple: immutable.Tuple(tuple),
    frozenset: immutable.Tuple(frozenset),
    weakref.ref: immutable.WeakReference(),
}


def kind_of(value: Any) -> Kind | None:
    """Returns None for an object that is not looked into."""
    kind = _kind_of_class(type(value))  # type: ignore[arg-type]
    if type(kind) is Instance:
        return None if kind.base and kind.base.__len__(value) > MOST_ITEMS else kind
    if kind is CLASS:
        return None if is_opaque(value.__module__) else kind
    if kind is ARRAY:
        kind = _OBJECT_ARRAY if value.dtype.hasobject else ARRAY
        return kind if 0 < value.size <= MOST_ITEMS else None
    if kind is _BUILTIN_METHOD:
        # A built-in function has its Python module there, and a class method its class.
        return None if kind_of(value.__self__) in (None, PYTHON_MODULE, CLASS) else kind
    if kind is GENERATOR:
        # Other threads draw from those too, so `guard/global_generators.py` looks after them.
        return None if value in GLOBAL_GENERATOR_OBJECTS else kind
    if kind is FUNCTION:
        # Such a function runs JAX, and its closure holds what it has compiled.
        return None if str(value.__globals__.get("__name__")).startswith(_JAX_SIDE) else kind
    return kind


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind | None:
    if cls in _BY_CLASS:
        return _BY_CLASS[cls]
    for base, kind in _BY_BASE.items():
        if issubclass(cls, base):
            return kind
    # A thread changes its attributes at any moment.
    if issubclass(cls, (*ATOMS, threading.Thread)) or is_scripted_class(cls):
        return None
    is_users = not all(is_opaque(base.__module__) for base in cls.__mro__)
    is_open = is_users or str(cls.__module__).startswith(_OPEN_MODULES)
    if is_open or issubclass(cls, (nn.Module, types.SimpleNamespace)):
        return Instance(cls, has_attributes=cls is not collections.OrderedDict)
    return Instance(cls, has_attributes=False) if issubclass(cls, CONTAINERS) else None


def is_opaque(module_name: object) -> bool:
    """Whether a Python module is one whose code and objects are not looked into."""
    return str(module_name).partition(".")[0] in _OPAQUE_PACKAGES


def children(value: Any) -> Children:
    """Returns what any object holds, by key."""
    kind = kind_of(value)
    return kind.children(value) if kind else {}
