"""An operator's arguments as a dictionary key."""

import struct
from collections.abc import Callable, Hashable
from typing import Any

import torch

from jaxtorch_prim.ir.formulas import Formula

# Equality tells their values apart exactly, and none of them equals a value of another.
_EXACT = frozenset(
    {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


def frozen(tree: Any, kind: type, describe: Callable[[Any], Hashable]) -> Hashable:
    """Returns nested arguments as tuples, with `describe(leaf)` for each instance of `kind`.

    Python finds `1`, `1.0` and `True` equal, and `0.0` and `-0.0` too. Operators do not, so the
    keys of those differ. A NaN's key equals itself.
    """
    if isinstance(tree, (tuple, list)):
        items: list[Hashable] = [tuple]
        for item in tree:
            if type(item) in _EXACT:
                items.append(item)
            elif isinstance(item, kind):
                # No other item's key is a class, so this one marks the next as a description.
                items += kind, describe(item)
            else:
                items.append(frozen(item, kind, describe))
        return tuple(items)
    cls: Any = type(tree)
    if cls in _EXACT:
        return tree
    if isinstance(tree, kind):
        return kind, describe(tree)
    if isinstance(tree, dict):
        return dict, tuple(tree), frozen(tuple(tree.values()), kind, describe)
    if isinstance(tree, (float, complex)):
        return cls, struct.pack("dd", tree.real, tree.imag)
    if isinstance(tree, (int, Formula)):
        return cls, tree
    return _Identity(tree)


class _Identity:
    """An object of unknown equality, such as a generator. It equals only itself."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
