"""The lists of like layers that `scan_layers=` names: their weights, and how they may differ."""

import collections
import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import (
    buffer_table,
    is_scripted,
    parameter_table,
    submodule_table,
)
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.frontend import weights
from jaxtorch_prim.interop import objects
from jaxtorch_prim.interop.wrapped_tensors import is_wrapper

_ABSENT = "absent"
_FIX = "Leave scan_layers out, or name a list whose layers are all alike."


class LayerList(NamedTuple):
    path: str
    # For each stacked name, that weight's name in each layer.
    stacks: dict[str, tuple[str, ...]]
    # The weights that are one tensor in all the layers, and so keep their names.
    shared: tuple[str, ...]


class Difference(NamedTuple):
    """An attribute that is not the same in every layer."""

    part: str
    attribute: str
    message: str


def checked_paths(module: nn.Module | None, option: Any) -> tuple[str, ...]:
    if option is None:
        return ()
    paths = (option,) if isinstance(option, str) else option
    is_valid = isinstance(paths, (list, tuple)) and all(isinstance(p, str) for p in paths)
    if module is None or not is_valid:
        raise InvalidTypeError(
            "scan_layers takes the path of a ModuleList or Sequential inside the wrapped module, "
            f"such as 'model.layers', or several paths. It got {option!r}."
        )
    parts = module.named_modules()
    lists = [n for n, x in parts if isinstance(x, (nn.ModuleList, nn.Sequential)) and len(x)]
    for path in paths:
        if path not in lists:
            outermost = [name for name in lists if not any(_within(name, x) for x in lists if x)]
            raise InvalidValueError(
                f"scan_layers: the module has no ModuleList or Sequential of layers at {path!r}. "
                f"It has {', '.join(map(repr, outermost)) or 'none'}."
            )
        if any(_within(path, other) for other in paths):
            raise InvalidValueError(f"scan_layers: {path!r} is inside another path. Leave it out.")
    return tuple(dict.fromkeys(paths))


def _within(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def layers_at(module: nn.Module, path: str) -> list[nn.Module]:
    return list(submodule_table(module.get_submodule(path)).values())


def layer_list(module: nn.Module, path: str) -> LayerList:
    """Raises unless the layers have the same parts, with weights of the same shapes."""
    layers = layers_at(module, path)
    if any(is_scripted(layer) or layer is None for layer in layers):
        raise InvalidValueError(f"scan_layers needs Python modules in '{path}'. {_FIX}")
    first = _outline(layers[0])
    for position, layer in enumerate(layers[1:], 1):
        other = _outline(layer)
        for name in first | other:
            a, b = first.get(name, _ABSENT), other.get(name, _ABSENT)
            if a != b:
                raise InvalidValueError(f"{_differs(path, name, position, a, b)}. {_FIX}")
    slots = list(weights.slots(module))
    names = {id(slot.tensor): slot.name for slot in slots}
    places = collections.Counter(id(slot.tensor) for slot in slots)
    stacks, shared = {}, []
    inner = [list(weights.slots(layer)) for layer in layers]
    own_places = collections.Counter(id(slot.tensor) for slot in inner[0])
    for row in zip(*(_by_name(found) for found in inner), strict=True):
        rows, name = tuple(names[id(slot.tensor)] for slot in row), joined(path, row[0].name)
        if len(set(rows)) == 1 and len(rows) > 1:
            shared.append(rows[0])
            continue
        is_tied = any(places[id(s.tensor)] != own_places[id(row[0].tensor)] for s in row)
        if is_tied or len(set(rows)) < len(rows):
            fault = "is shared with some other layer or module, and stacking would untie it"
        elif any(is_wrapper(slot.tensor) for slot in row):
            fault = "is a tensor subclass, which cannot be stacked"
        elif name in names.values():
            fault = "is also the name of one layer's weight"
        else:
            stacks[name] = rows
            continue
        raise InvalidValueError(f"scan_layers: '{name}' {fault}. {_FIX}")
    return LayerList(path, stacks, tuple(shared))


def _by_name(slots: Sequence[weights.Slot]) -> list[weights.Slot]:
    return [slot for _, slot in sorted({slot.name: slot for slot in slots}.items())]


def _outline(layer: nn.Module) -> dict[str, str]:
    found = {name: _class_name(type(part)) for name, part in layer.named_modules()}
    return found | {
        slot.name: f"a {slot.kind} of {slot.tensor.dtype}{list(slot.tensor.shape)}"
        for slot in weights.slots(layer)
    }


def _class_name(kind: type) -> str:
    return f"a {kind.__module__}.{kind.__qualname__}"


def _differs(path: str, name: str, position: int, first: str, other: str) -> str:
    return (
        f"scan_layers runs the first layer's code for all of '{path}', but "
        f"{repr(name) if name else 'the layer'} is {first} in layer 0 and {other} in layer "
        f"{position}"
    )


def differences(layers: Sequence[nn.Module], path: str) -> tuple[Difference, ...]:
    """These are harmless unless the layer's code reads them, as most never read their index."""
    found: dict[tuple[str, str], Difference] = {}
    for position, layer in enumerate(layers[1:], 1):
        for part, name, a, b in _unlike(layers[0], layer):
            if (part, name) not in found:
                message = _differs(path, joined(part, name), position, _shown(a), _shown(b))
                found[part, name] = Difference(part, name, message)
    return tuple(found.values())


def _shown(value: Any) -> str:
    is_plain = isinstance(value, (int, float, str, type(None)))
    return str(value) if is_plain else f"a {type(value).__name__}"


def _unlike(first: nn.Module, other: nn.Module) -> Iterator[tuple[str, str, Any, Any]]:
    parts = [(name, a, other.get_submodule(name)) for name, a in first.named_modules()]
    # What stands at the same place in both. A hook or a list of weights may refer to these.
    matched = {(id(a), id(b)) for _, a, b in parts}
    for _, a, b in parts:
        matched.update((id(t(a)), id(t(b))) for t in (parameter_table, buffer_table))
    rows = zip(*(_by_name(list(weights.slots(layer))) for layer in (first, other)), strict=True)
    matched.update((id(a.tensor), id(b.tensor)) for a, b in rows)
    for part, a, b in parts:
        for name in vars(a) | vars(b):
            pair = vars(a).get(name, _ABSENT), vars(b).get(name, _ABSENT)
            if not _alike(*pair, matched):
                yield part, name, *pair


def _alike(a: Any, b: Any, matched: set[tuple[int, int]], depth: int = 12) -> bool:
    if a is b or (id(a), id(b)) in matched:
        return True
    if type(a) is not type(b) or not depth or isinstance(a, torch.Tensor):
        return False
    if isinstance(a, (int, float, complex, str, bytes, set, frozenset, range, torch.device)):
        return bool(a == b)
    ours, theirs = _members(a), _members(b)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(_alike(x, y, matched, depth - 1) for x, y in zip(ours, theirs, strict=True))


def _members(value: Any) -> Sequence[Any] | None:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        # Torch keeps hooks under numbers that are never equal.
        are_hooks = type(value) is collections.OrderedDict and all(type(k) is int for k in value)
        return [*value.values()] if are_hooks else [*value, *value.values()]
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, *defaults, *(cell.cell_contents for cell in cells)]
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, weakref.ref):
        return (value(),)
    return objects.contents(value) if objects.base_of(type(value)) else None
