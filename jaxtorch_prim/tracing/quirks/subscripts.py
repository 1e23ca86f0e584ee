"""Traces `table[i]` and `table[i] = row`, where `i` is a 0-d tensor.

Torch reads `i` and takes a view. A graph cannot, so it gathers a copy. That is the same until one
of the two is written to, or read by explicit strides.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from jaxtorch_prim._compat.torch_fakes import function_interceptor
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.ir.layouts import overlaps_itself
from jaxtorch_prim.tracing.traced_tensors import TracedTensor

REASON = (
    "it takes a view with a 0-d tensor as index, and then writes to that memory or reads it by "
    "strides (clone the view, or write table[i] = table[i] + row for table[i] += row)"
)
_MASKS = (torch.bool, torch.uint8)


def is_position(item: object) -> bool:
    """Whether it is an integer whose value only a run will know."""
    return isinstance(item, TracedTensor) and item.ndim == 0 and holds_integers(item)


def holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype in _MASKS)


class Subscripts:
    def __init__(self) -> None:
        # By a copy's storage, the storage that it stands for a view of.
        self._viewed: dict[int, int] = {}
        self._outdated: set[int] = set()
        # So that no storage's id is used twice.
        self._alive: list[torch.Tensor] = []
        self._position_class: type | None = None

    def watch(self, tensor: torch.Tensor) -> None:
        if is_position(tensor):
            if self._position_class is None:
                self._position_class = function_interceptor(TracedTensor, self._call)
            tensor.__class__ = self._position_class

    def would_differ(self, read: Iterable[torch.Tensor], written: Iterable[torch.Tensor]) -> bool:
        """Whether this step, the next in order, could tell a copy from a view."""
        if not self._viewed:
            return False
        changed = set(map(storage_id, written))
        if changed:
            self._outdated.update(copy for copy, base in self._viewed.items() if base in changed)
        return any(storage in self._viewed for storage in changed) or any(
            storage_id(tensor) in self._outdated for tensor in read
        )

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.Tensor.__setitem__:
            return _set(*args)
        if function is not torch.Tensor.__getitem__:
            return function(*args, **kwargs)
        table, index = args
        whole = table
        while found := _first_position(table, index):
            gathering, index = found
            table = table[gathering]
        result = table[index]
        if table is not whole and storage_id(result) == storage_id(table):
            base = storage_id(whole)
            self._viewed[storage_id(table)] = self._viewed.get(base, base)
            self._alive += whole, table
        return result


def _set(table: torch.Tensor, index: Any, value: Any) -> None:
    # Writing a part back would undo the assignment where the table overlaps itself.
    if not overlaps_itself(table) and (found := _first_position(table, index)):
        gathering, index = found
        part = table[gathering]
        _set(part, index, value)
        table[gathering] = part
    else:
        table[index] = value


def _first_position(table: torch.Tensor, index: Any) -> tuple[Any, Any] | None:
    """An index that narrows one axis to that position, and the index into what it gives."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_plain, items)):
        return None
    axis, indexed = 0, sum(item is not None and item is not ... for item in items)
    for number, item in enumerate(items):
        if is_position(item):
            # A copy, since autograd keeps it and the code may go on to change `i`.
            position = item.to(torch.int64, copy=True).unsqueeze(0)
            return (*[slice(None)] * axis, position), (*items[:number], 0, *items[number + 1 :])
        axis += table.ndim - indexed if item is ... else item is not None
    return None


def _is_plain(item: object) -> bool:
    """Whether it takes one axis, unless it is None or an ellipsis."""
    if isinstance(item, torch.Tensor):
        return holds_integers(item)
    if isinstance(item, list):
        return all(type(entry) is int for entry in item)
    return item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)
