"""The real values of the part of a recording that depends on constants alone.

They are computed only once the code asks for a value, so other recordings cost nothing more.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modes import call_from_mode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node, Value, is_literal, paired
from jaxtorch_prim.ir.sizes import symbols_in
from jaxtorch_prim.ir.trees import map_leaves

# For one tensor, and for all of one recording's together.
MOST_BYTES = 32 << 20
_MOST_BYTES_IN_ALL = 8 * MOST_BYTES


class KnownValues:
    def __init__(self) -> None:
        self._tensors: dict[Value, torch.Tensor] = {}
        # For each storage whose contents are known, the captured tensors that they come from.
        self._sources: dict[object, frozenset[Value]] = {}
        # By a constant's storage. Weights are many and large, and are trained.
        self._unusable: set[object] = set()
        # The storages of constants, which are the user's own memory.
        self._captured: set[object] = set()
        self._node_count = self._constant_count = self._bytes = 0

    def note_constant(self, value: Value, original: torch.Tensor) -> None:
        if isinstance(original, nn.Parameter):
            self._unusable.add(value.storage)

    def catch_up(self, constants: Mapping[Value, torch.Tensor], nodes: Sequence[Node]) -> None:
        with no_dispatch_modes(), torch.no_grad():
            for value, tensor in list(constants.items())[self._constant_count :]:
                self._captured.add(value.storage)
                if value.storage not in self._unusable and _bytes(value) <= MOST_BYTES:
                    self._tensors[value] = tensor
                    self._sources[value.storage] = frozenset(() if is_literal(tensor) else [value])
            for node in nodes[self._node_count :]:
                if not self._run(node):
                    for storage in node.writes:
                        self._sources.pop(storage, None)
        self._constant_count, self._node_count = len(constants), len(nodes)

    def __contains__(self, value: Value) -> bool:
        return value in self._tensors and value.storage in self._sources

    def __getitem__(self, value: Value) -> torch.Tensor:
        return self._tensors[value]

    def sources(self, value: Value) -> frozenset[Value]:
        """Returns the captured tensors that its contents were computed from."""
        return self._sources[value.storage]

    def _run(self, node: Node) -> bool:
        op, operands = node.op, node.operands
        if not isinstance(op, OpOverload) or node.is_foreign or op in table.UNINITIALISED:
            return False
        if not all(value in self for value in operands) or symbols_in((node.args, node.kwargs)):
            return False
        if not self._captured.isdisjoint(node.writes):
            return False
        sizes = [*map(_bytes, node.allocations)]
        is_small = max(sizes, default=0) <= MOST_BYTES
        if not is_small or self._bytes + sum(sizes) > _MOST_BYTES_IN_ALL:
            return False
        args, kwargs = map_leaves(self._tensors.__getitem__, (node.args, node.kwargs), Value)
        try:
            results = paired(node.result, call_from_mode(op, args, kwargs))
        except Exception:  # The graph raises it again when it runs.
            return False
        self._bytes += sum(sizes)
        self._tensors.update(results)
        sources = frozenset[Value]().union(*map(self.sources, operands))
        self._sources |= dict.fromkeys((*node.writes, *(v.storage for v, _ in results)), sources)
        return True


def _bytes(value: Value) -> int:
    return (value.span - value.offset) * value.dtype.itemsize
