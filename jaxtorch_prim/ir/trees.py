"""Maps over the nested lists, tuples and dicts that operators take and return.

These run several times for each node of a graph, so they call themselves only for containers.
"""

from collections.abc import Callable, Iterable
from typing import Any

_CONTAINERS = list, tuple, dict


def leaves(tree: Any, kind: type) -> list[Any]:
    """Returns the instances of `kind` in nested operator arguments or results."""
    if isinstance(tree, kind):
        return [tree]
    found: list[Any] = []
    if isinstance(tree, _CONTAINERS):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, _CONTAINERS) and item:
                found += leaves(item, kind)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_leaves(function, item, kind) for name, item in tree.items()}
    if not isinstance(tree, _CONTAINERS):
        return tree
    items = []
    for item in tree:
        if isinstance(item, kind):
            item = function(item)
        elif isinstance(item, _CONTAINERS):
            item = map_leaves(function, item, kind)
        items.append(item)
    return items if isinstance(tree, list) else tuple(items)


def with_leaves(tree: Any, replacements: Iterable[Any], kind: type) -> Any:
    """The tree with its instances of `kind` replaced, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree, kind)
