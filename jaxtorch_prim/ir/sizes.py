"""Arithmetic on sizes, each of which is a number or one of torch's symbols.

Python's `==` on a symbol answers for an example value, and records that the graph holds only for
sizes that give the same answer. Code that merely looks for a shortcut should not narrow a graph so.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_symbolic import is_always_true
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.trees import leaves

SYMBOLS: Any = torch.SymInt, torch.SymFloat, torch.SymBool


def symbols_in(tree: Any) -> list[Any]:
    return leaves(tree, SYMBOLS)


def same_sizes(these: Sequence[int], those: Sequence[int]) -> bool:
    """Whether they are equal for every value of their symbols."""
    if len(these) != len(those):
        return False
    return all(is_always_true(a == b) for a, b in zip(these, those, strict=True))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of `torch.empty(shape)`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size if isinstance(size, Formula) else max(size, 1)
    return tuple(reversed(strides))


def span(shape: Sequence[int], strides: Sequence[int], offset: int) -> int:
    """Returns how many elements of a storage lie from its start up to a view's last one."""
    if 0 in shape:
        return 0
    end = offset + 1
    for size, stride in zip(shape, strides, strict=True):
        end += (size - 1) * stride
    return end
