"""Values that differ between layers, but are no attributes of their parts.

They are on a weight, or in a table that the layers share and look themselves up in. No read of
those can be watched, so it counts as one that the code can reach them.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_hooks
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.alike import Outline
from jaxtorch_prim.objects.comparing import Difference, first_difference
from jaxtorch_prim.objects.parts import DICT, ITEMS, MISSING
from jaxtorch_prim.objects.walk import Node, Walk
from jaxtorch_prim.scan_layers.layer_lists import differs
from jaxtorch_prim.scan_layers.side_channels import code_roots


def check_group(layers: Sequence[nn.Module], path: str, positions: Sequence[int]) -> None:
    """Checks all that these layers' code reaches, but for the tables of their forward hooks."""
    if len(positions) < 2:
        return
    start, *others = positions
    first, roots = Outline(layers[start]), code_roots(layers[start])
    hooks = [[*forward_hooks(part).values()] for part in layers[start].modules()][1:]
    names = Walk(roots | {"forward hooks": hooks}).names
    for position in others:
        for name, found in first.other_weight_attributes(Outline(layers[position])):
            if name in names:
                raise _error(differs(path, start, position, found))
    check_tables(layers, path, positions, roots, code_roots(layers[others[-1]]))


def check_tables(
    layers: Sequence[nn.Module], path: str, positions: Sequence[int], *roots: Mapping[str, Any]
) -> None:
    """Checks the tables that are within reach of each of the roots."""
    members = {position: _members(layers[position]) for position in positions}
    ids = {id(member) for found in members.values() for member in found.values()}
    reached, *more = ({id(x.value): x for x in _tables(Walk(each), ids)} for each in roots)
    start, *others = positions
    for table in (x for key, x in reached.items() if all(key in each for each in more)):
        entries = _entries(table)
        for position in others:
            pairs = {name: (x, members[position].get(name)) for name, x in members[start].items()}
            matched = {(id(a), id(b)) for a, b in pairs.values()}
            for name, pair in pairs.items():
                a, b = (entries.get(id(member), MISSING) for member in pair)
                if first_difference(a, b, matched=matched):
                    found = Difference(f"{table.path}[{name or 'layer'}]", a, b)
                    raise _error(differs(path, start, position, found))


def _members(layer: nn.Module) -> dict[str, Any]:
    return dict(layer.named_modules()) | {x.name: x.tensor for x in weights.slots(layer)}


def _tables(walk: Walk, ids: set[int]) -> Iterator[Node]:
    """Yields the containers that list one of these objects, and that are not inside one."""
    for node in walk.nodes.values():
        if node.parent and node.key is not DICT and not ids.isdisjoint(_entries(node)):
            above: Node | None = node
            while above and id(above.value) not in ids:
                above = above.parent
            if above is None:
                yield node


def _entries(node: Node) -> dict[int, Any]:
    """By an object's id, what a lookup of it gives: a value, a position, or that it is there."""
    if isinstance(node.value, dict):
        return {_id_in(key): value for key, value in node.children.items()}
    if isinstance(node.value, (set, frozenset)):
        return {_id_in(item): "present" for item in node.value}
    items = node.value if type(node.value) is tuple else node.children.get(ITEMS, ())
    return {_id_in(item): f"item {i}" for i, item in enumerate(items)}


def _id_in(key: Any) -> int:
    """A table may hold an object by its id, or by a weak reference."""
    if isinstance(key, weakref.ref):
        return id(key())
    return key if type(key) is int else id(key)


def _error(difference: str) -> UnsupportedCodeError:
    return UnsupportedCodeError(
        f"{difference}, and their code may read it. Keep it in a buffer of the layer, or leave "
        "scan_layers out."
    )
