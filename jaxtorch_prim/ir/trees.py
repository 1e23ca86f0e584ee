"""Maps over the nested lists, tuples and dicts that operators take and return."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in nested operator arguments or results."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, kind):
                yield item
            elif isinstance(item, (list, tuple, dict)):
                yield from leaves(item, kind)


def map_leaves(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_leaves(function, item, kind) for name, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, item, kind) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def with_leaves(tree: Any, replacements: Iterable[Any], kind: type) -> Any:
    """The tree with its instances of `kind` replaced, in order."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), tree, kind)
