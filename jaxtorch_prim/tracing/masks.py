"""Finds the positions that a mask selects, once for all the masks that are computed alike.

So `x[x > 0]` and `y[x > 0]` have one symbol for their size, and nothing has to be assumed of them.
"""

from collections.abc import Hashable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.graph import Node, Value

aten = torch.ops.aten


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class Masks:
    def __init__(self) -> None:
        # For each value so far, the first one that was computed in the same way.
        self._firsts: dict[Value, Value] = {}
        self._results: dict[Hashable, list[Value]] = {}
        self._last_writes: dict[object, Node] = {}
        self._positions: dict[Hashable, list[torch.Tensor]] = {}
        self._node_count = 0

    def replaced(self, recorder: Any, source: Any, indices: Any) -> list[Any] | None:
        """Returns the indices, with the positions that each mask selects in its place."""
        replaced = []
        for index in indices:
            if not is_mask(index):
                replaced.append(index)
                continue
            covered = source.tensor_type.shape[len(replaced) :][: index.ndim]
            if not index.ndim or not recorder.sizes.expect_same(index.tensor_type.shape, covered):
                return None
            replaced += self._selected(recorder, index)
        return replaced

    def _selected(self, recorder: Any, mask: torch.Tensor) -> list[torch.Tensor]:
        self._catch_up(recorder.nodes)
        key = self._contents(recorder.value(mask))
        if key not in self._positions:
            found = recorder.execute(aten.nonzero.default, (mask,), {})
            columns = ((found, 1, axis) for axis in range(mask.ndim))
            self._positions[key] = [recorder.execute(aten.select.int, c, {}) for c in columns]
        return self._positions[key]

    def _contents(self, value: Value) -> Hashable:
        """Returns a key that is equal for values which now hold the same."""
        return self._firsts.get(value, value), self._last_writes.get(value.storage)

    def _catch_up(self, nodes: list[Node]) -> None:
        for node in nodes[self._node_count :]:
            is_pure = isinstance(node.op, OpOverload) and not (node.writes or node.is_foreign)
            if is_pure and node.op not in table.UNINITIALISED:
                call = node.op, frozen((*node.args, node.kwargs or None), Value, self._contents)
                firsts = self._results.setdefault(call, node.results)
                self._firsts.update(zip(node.results, firsts, strict=True))
            self._last_writes.update(dict.fromkeys(node.writes, node))
        self._node_count = len(nodes)
