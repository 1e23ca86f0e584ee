"""The lists of layers that `scan_layers=` names: their weights, and how they may differ."""

import collections
from collections.abc import Callable, Sequence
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

_FIX = "Leave scan_layers out, or name a list whose layers repeat."


class Group(NamedTuple):
    """The layers of a list that have the same parts, with weights of the same shapes."""

    positions: tuple[int, ...]
    # For each stacked name, that weight's name in each layer.
    stacks: dict[str, tuple[str, ...]]
    # The weights that are one tensor in all the layers, and so keep their names.
    shared: tuple[str, ...]
    # False for a layer that is like no other. To the user, its weights are not stacked.
    is_stacked: bool


class LayerList(NamedTuple):
    path: str
    groups: tuple[Group, ...]
    # For each layer, the number of its group.
    group_numbers: tuple[int, ...]

    def group_of(self, position: int) -> Group:
        return self.groups[self.group_numbers[position]]

    def names_in(self, position: int) -> dict[str, str]:
        """Returns, for each stacked name, the name of that weight in one layer."""
        group = self.group_of(position)
        row = group.positions.index(position)
        return {name: rows[row] for name, rows in group.stacks.items()}


class Difference(NamedTuple):
    """An attribute that is not the same in every layer of a group."""

    part: str
    attribute: str
    message: str
    # Whether it is an int in each of them, or a float in each.
    is_number: bool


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


def are_too_varied(distinct: int, length: int) -> bool:
    """Whether so many of a list's layers need code of their own that a scan would save little."""
    return distinct > max(2, 0.75 * length)


def layer_list(module: nn.Module, path: str) -> LayerList:
    """Sorts the layers into groups, and names each group's weights."""
    layers = layers_at(module, path)
    if any(is_scripted(layer) or layer is None for layer in layers):
        raise InvalidValueError(f"scan_layers needs Python modules in '{path}'. {_FIX}")
    numbers = _numbered(layers, lambda a, b: not a.other_structure(b))
    members = [tuple(i for i, n in enumerate(numbers) if n == x) for x in range(max(numbers) + 1)]
    if are_too_varied(len(members), len(layers)):
        other = members[1][0]
        found = Outline(layers[0]).other_structure(Outline(layers[other]))
        assert found is not None
        raise InvalidValueError(f"{differs(path, 0, other, found)}. {_FIX}")
    # The largest group has the plain names. Of two as large, the first is more likely the odd one.
    largest = max(reversed(members), key=len)
    slots = list(weights.slots(module))
    groups = (_group(slots, layers, path, positions, positions is largest) for positions in members)
    return LayerList(path, tuple(groups), numbers)


def _numbered(
    layers: Sequence[nn.Module], are_alike: Callable[[Outline, Outline], bool]
) -> tuple[int, ...]:
    """Gives layers that are alike the same number, counting from 0."""
    firsts: list[Outline] = []
    numbers = []
    for outline in map(Outline, layers):
        number = next((n for n, x in enumerate(firsts) if are_alike(x, outline)), len(firsts))
        if number == len(firsts):
            firsts.append(outline)
        numbers.append(number)
    return tuple(numbers)


def _group(
    slots: Sequence[weights.Slot],
    layers: Sequence[nn.Module],
    path: str,
    positions: tuple[int, ...],
    is_largest: bool,
) -> Group:
    """`slots` are those of the whole module."""
    names = {id(slot.tensor): slot.name for slot in slots}
    places = collections.Counter(id(slot.tensor) for slot in slots)
    inner = [list(weights.slots(layers[position])) for position in positions]
    own_places = collections.Counter(id(slot.tensor) for slot in inner[0])
    is_stacked = is_largest or len(positions) > 1
    prefix = path if is_largest else joined(path, f"{positions[0]}+")
    stacks, shared = {}, []
    for row in zip(*(_by_name(found) for found in inner), strict=True):
        rows, name = tuple(names[id(slot.tensor)] for slot in row), joined(prefix, row[0].name)
        is_tied = any(places[id(s.tensor)] != own_places[id(row[0].tensor)] for s in row)
        is_subclass = any(is_wrapper(slot.tensor) for slot in row)
        if len(set(rows)) == 1 and len(layers) > 1 and (len(rows) > 1 or is_tied or is_subclass):
            shared.append(rows[0])
            continue
        if is_tied or len(set(rows)) < len(rows):
            fault = "is shared with some other layer or module, and stacking would untie it"
        elif is_subclass:
            fault = "is a tensor subclass, which cannot be stacked"
        elif is_stacked and name in names.values():
            fault = "is also the name of one layer's weight"
        else:
            stacks[name if is_stacked else rows[0]] = rows
            continue
        raise InvalidValueError(f"scan_layers: '{name}' {fault}. {_FIX}")
    return Group(positions, stacks, tuple(shared), is_stacked)


def _by_name(slots: Sequence[weights.Slot]) -> list[weights.Slot]:
    return [slot for _, slot in sorted({slot.name: slot for slot in slots}.items())]


def differs(path: str, first: int, position: int, found: comparing.Difference) -> str:
    ours, theirs = found.shown()
    return (
        f"scan_layers needs the layers of '{path}' to repeat, but "
        f"{repr(found.path) if found.path else 'the layer'} is {ours} in layer {first} and "
        f"{theirs} in layer {position}"
    )


def differences(layers: Sequence[nn.Module], path: str, group: Group) -> tuple[Difference, ...]:
    """These are harmless unless the layer's code reads them, as most never read their index."""
    found: dict[tuple[str, str], Difference] = {}
    start, *others = group.positions
    first = Outline(layers[start])
    for position in others:
        for part, name, difference in first.other_attributes(Outline(layers[position])):
            # Each call of a layer carries its modes.
            if (part, name) not in found and name != "training":
                message = differs(path, start, position, difference)
                owners = (layers[i].get_submodule(part) for i in group.positions)
                types = {type(vars(owner).get(name)) for owner in owners}
                found[part, name] = Difference(part, name, message, types in ({int}, {float}))
    return tuple(found.values())


def attribute_values(layers: Sequence[nn.Module], read: Difference) -> tuple[int, ...]:
    """Gives the same number to layers that are alike in their parts and in this attribute."""

    def are_alike(a: Outline, b: Outline) -> bool:
        return not a.other_structure(b) and not a.other_attribute(b, read.part, read.attribute)

    return _numbered(layers, are_alike)
