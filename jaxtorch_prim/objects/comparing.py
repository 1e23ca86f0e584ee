"""The one comparison: where two objects first differ, if they are not alike."""

import collections
import types
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.kinds import kind_of
from jaxtorch_prim.objects.mutable import Instance
from jaxtorch_prim.objects.parts import ATOMS, ITEMS, MISSING, Children, Field, Kind, Role
from jaxtorch_prim.objects.walk import Node

# Equal objects of these classes can stand for each other.
_VALUES = (*ATOMS, range, slice, torch.device, torch.dtype)


class Difference(NamedTuple):
    """The two objects that differ, of which one may be `MISSING`, and their path."""

    path: str
    first: Any
    second: Any

    def shown(self) -> tuple[str, str]:
        """Returns a few words for each of the two."""
        return _shown(self.first), _shown(self.second)


def _shown(value: Any) -> str:
    if value is MISSING:
        return "absent"
    if isinstance(value, (type, types.FunctionType)):
        return value.__qualname__
    return str(value) if isinstance(value, _VALUES) else f"a {type(value).__name__}"


def first_difference(
    a: Any, b: Any, path: str = "", matched: Container[tuple[int, int]] = ()
) -> Difference | None:
    """Returns None if the two have the same classes, structure and values throughout.

    Functions are alike if they have the same code, and alike closures. Tensors are alike if they
    have equal values. Anything that cannot be looked into is alike only to itself. `matched` has
    the ids of pairs that count as alike, such as the weights of two layers.
    """
    # It holds on to the objects, so that no id is used twice.
    seen: dict[tuple[int, int], object] = {}
    pending: collections.deque[tuple[Node, Any, Any, Any]] = collections.deque(
        [(Node(None, Kind(), None, None), path, a, b)]
    )
    while pending:
        parent, key, a, b = pending.popleft()
        ids = id(a), id(b)
        if a is b or ids in seen or ids in matched:
            continue
        seen[ids] = a, b
        if not _look_alike(a, b):
            return Difference(parent.path_to(key).removeprefix("."), a, b)
        ours, theirs = _parts(a), _parts(b)
        node = Node(a, Kind(), parent, key)
        for name in ours | theirs:
            # The path goes on through a function's variables, to say whose they are.
            is_variable = type(name) is Field and name.role is Role.VARIABLE
            step = Field(name.name, Role.ATTRIBUTE) if is_variable else name
            pending.append((node, step, ours.get(name, MISSING), theirs.get(name, MISSING)))
    return None


def _look_alike(a: Any, b: Any) -> bool:
    """Compares two objects that are not the same one, apart from their parts."""
    if isinstance(a, type) and isinstance(b, type):
        # Torch makes a class for each traced or parametrised module.
        return (a.__qualname__, a.__bases__) == (b.__qualname__, b.__bases__)
    kind = kind_of(a)
    if kind is not kind_of(b) and not isinstance(a, torch.nn.Module):
        return False
    if type(a) is not type(b):
        return isinstance(a, torch.nn.Module) and _look_alike(type(a), type(b))
    if isinstance(a, _VALUES):
        # By their text, since 0.0 equals -0.0 and NaN equals nothing.
        return repr(a) == repr(b) if isinstance(a, (float, complex)) else bool(a == b)
    if isinstance(a, (np.ndarray, np.generic)):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if kind is kinds.TENSOR:
        return _are_equal_tensors(a, b)
    if kind is kinds.FUNCTION:
        return bool(a.__code__ == b.__code__)
    if isinstance(kind, Instance):
        return kind.shows_all_state
    return kind not in (None, kinds.PYTHON_MODULE, kinds.GENERATOR)


def _parts(value: Any) -> Children:
    if isinstance(value, type):
        members = vars(value).items()
        return {name: x for name, x in members if isinstance(x, (types.FunctionType, property))}
    parts = kinds.children(value)
    if isinstance(value, types.FunctionType):
        names = value.__code__.co_names
        return parts | {name: value.__globals__.get(name) for name in names}
    if type(value) is collections.OrderedDict and all(type(key) is int for key in parts):
        # Torch keeps hooks under numbers that are never equal, so those count by position.
        return dict(enumerate(parts.values()))
    return {ITEMS: tuple(sorted(value, key=repr))} if type(value) is set else parts


def _are_equal_tensors(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_plain = type(a) is torch.Tensor and a.layout == b.layout == torch.strided
    if not is_plain or a.is_meta or b.is_meta or a.requires_grad or b.requires_grad:
        return False
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
