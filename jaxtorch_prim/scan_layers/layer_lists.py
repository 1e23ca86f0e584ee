"""The lists of like layers that `scan_layers=` names: their weights, and how they may differ."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from jaxtorch_prim._compat.torch_modules import (
    is_scripted,
    submodule_table,
)
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.alike import Outline
from jaxtorch_prim.objects import comparing
from jaxtorch_prim.pytrees.wrapped_tensors import is_wrapper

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
    first = Outline(layers[0])
    for position, layer in enumerate(layers[1:], 1):
        if found := first.other_structure(Outline(layer)):
            raise InvalidValueError(f"{_differs(path, position, found)}. {_FIX}")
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


def _differs(path: str, position: int, found: comparing.Difference) -> str:
    first, other = found.shown()
    return (
        f"scan_layers runs the first layer's code for all of '{path}', but "
        f"{repr(found.path) if found.path else 'the layer'} is {first} in layer 0 and {other} in "
        f"layer {position}"
    )


def differences(layers: Sequence[nn.Module], path: str) -> tuple[Difference, ...]:
    """These are harmless unless the layer's code reads them, as most never read their index."""
    found: dict[tuple[str, str], Difference] = {}
    first = Outline(layers[0])
    for position, layer in enumerate(layers[1:], 1):
        for part, name, difference in first.other_attributes(Outline(layer)):
            if (part, name) not in found:
                found[part, name] = Difference(part, name, _differs(path, position, difference))
    return tuple(found.values())
