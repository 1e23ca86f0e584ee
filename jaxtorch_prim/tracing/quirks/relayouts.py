"""Finds the uses of `t_()` and its like that would give a trace the wrong gradient.

After a change in place, autograd rebuilds a real view from its strides. It rebuilds a fake one by
repeating the operators that made it, and those leave out any change of layout.
"""

from collections.abc import Iterable

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import is_view, storage_id
from jaxtorch_prim.ir.operators import operator

REASON = (
    "it changes the shape or strides of a tensor in place, as t_() does, while its memory has "
    "other views (use the operator without the underscore)"
)


class Relayouts:
    def __init__(self) -> None:
        self._viewed: set[int] = set()
        self._with_relaid_view: set[int] = set()

    def would_mislead(self, op: OpOverload, first: object, written: Iterable[torch.Tensor]) -> bool:
        """Takes each operator in order, with its first argument."""
        if written and not self._with_relaid_view.isdisjoint(map(storage_id, written)):
            return True
        if not isinstance(first, torch.Tensor) or not first.requires_grad:
            return False
        storage = storage_id(first)
        if operator(op).changes_only_layout:
            if not is_view(first):
                return storage in self._viewed
            is_second = storage in self._with_relaid_view
            self._with_relaid_view.add(storage)
            return is_second
        if op.is_view:
            self._viewed.add(storage)
        return False
