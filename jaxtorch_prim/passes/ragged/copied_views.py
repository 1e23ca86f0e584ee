"""Lets code write through a view that packed rows cannot have, such as `selection[1:]`.

Its rule gives a copy. After each write to that storage, the copy that was written to goes back into
its source, and every view is taken again.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim.ir.graph import Node, Value, paired
from jaxtorch_prim.ir.kinds import written_values
from jaxtorch_prim.passes.ragged import nodes
from jaxtorch_prim.passes.ragged.layout import Ragged


class CopiedViews:
    def __init__(self, ragged: Ragged, known: dict[Value, Any]) -> None:
        """`known` is the vectoriser's own table."""
        self._ragged, self._known = ragged, known
        self._copies: set[Value] = set()
        # By storage, the nodes that have made its views. An update's result is one too.
        self._views: dict[object, list[Node]] = collections.defaultdict(list)
        self._sources: dict[Value, tuple[Node, Value]] = {}

    def note_copy(self, view: Value) -> None:
        self._copies.add(view)

    def follow(self, node: Node, run_node: Callable[[Node], None]) -> None:
        """Takes each node once it has run."""
        for value in (value for value in node.results if value not in node.allocations):
            aliases = [
                v for v in (*written_values(node), *node.operands) if v.storage is value.storage
            ]
            self._sources[value] = node, aliases[0]
            self._views[value.storage].append(node)
        for target in written_values(node):
            if any(view.storage is target.storage for view in self._copies):
                self._write_back(target)
                self._take_again(target.storage, run_node)

    def _write_back(self, value: Value) -> None:
        while value in self._sources:
            node, source = self._sources[value]
            if value in self._copies:
                whole = self._known[source]
                # The same view of each element's number shows where the copy's elements belong.
                numbers = self._ragged.count_to(whole.numel()).view(whole.shape)
                places = self._view_of(numbers, node, source, value)
                whole.put_(places, self._known[value])
            value = source

    def _view_of(self, tensor: torch.Tensor, node: Node, source: Value, view: Value) -> Any:
        def as_numbers(value: Value) -> Value:
            return Value(
                value.shape, value.strides, value.offset, torch.int64, value.device, value.storage
            )

        names = {value: as_numbers(value) for value in (source, *node.results)}
        self._known[names[source]] = tensor
        renamed = node.renamed(names)
        return dict(paired(renamed.result, nodes.vectorised(self._ragged, renamed)))[names[view]]

    def _take_again(self, storage: object, run_node: Callable[[Node], None]) -> None:
        for node in dict.fromkeys(self._views[storage]):
            if not node.writes:
                run_node(node)
                continue
            for value in (value for value in node.results if value.storage is storage):
                self._known[value] = self._known[self._sources[value][1]]
