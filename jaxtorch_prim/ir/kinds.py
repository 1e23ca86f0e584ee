"""The closed set of things that a node can call, `KINDS`, and which operands a call writes to.

Each kind is called like the operator in it, so an interpreter needs to know only those that it
treats specially.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir.draws import Draw, SeededDraw
from jaxtorch_prim.ir.graph import Node, Value, paired
from jaxtorch_prim.ir.layouts import restrided
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves


@dataclasses.dataclass(frozen=True)
class Require:
    """An operator that raises unless every element of its argument is true."""

    message: str

    def __call__(self, holds: torch.Tensor) -> None:
        if not holds.all():
            raise UnsupportedCodeError(self.message)

    def __str__(self) -> str:
        return "require"


@dataclasses.dataclass(frozen=True)
class Rows:
    """An operator that runs once for each row of a batch."""

    op: Callable[..., Any]
    size: int
    # For each tensor operand: a row's traced strides, or None if it has no batch axis.
    strides: tuple[tuple[int, ...] | None, ...]
    # For each tensor operand: whether the operator writes to it.
    writes: tuple[bool, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands = list(leaves((args, kwargs), torch.Tensor))
        # From the id of a written row to the whole tensor, which stands in for its results.
        wholes: dict[int, torch.Tensor] = {}
        results, keep_alive = [], []
        for index in range(self.size):
            rows = []
            for tensor, strides, written in zip(operands, self.strides, self.writes, strict=True):
                row = tensor if strides is None else tensor[index]
                if written:
                    wholes[id(row)] = tensor
                elif strides is not None and 0 not in strides:
                    # Some kernels trust the layout that the traced code arranged for them.
                    row = restrided(row, strides)
                rows.append(row)
            keep_alive.append(
                [row for row, written in zip(rows, self.writes, strict=True) if written]
            )
            row_args, row_kwargs = with_leaves((args, kwargs), rows, torch.Tensor)
            results.append(self.op(*row_args, **row_kwargs))
        return _stack(results, wholes)

    def __str__(self) -> str:
        return f"each_row[{self.op}]"


def _stack(rows: Sequence[Any], wholes: dict[int, torch.Tensor]) -> Any:
    first = rows[0]
    if isinstance(first, torch.Tensor):
        return wholes[id(first)] if id(first) in wholes else torch.stack(list(rows))
    if isinstance(first, (list, tuple)):
        return [_stack(parts, wholes) for parts in zip(*rows, strict=True)]
    return first


class Pure:
    """A node as a function from its operands to its `targets`, which writes to none of them."""

    def __init__(self, node: Node) -> None:
        self.node, self.op = node, node.op
        self._written, self._aside = written_values(node), targets(node)[len(node.results) :]

    def __call__(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        node, given = self.node, {}
        for value, tensor in zip(node.operands, operands, strict=True):
            # Some kernels trust the layout that the traced code arranged for them.
            laid_out = tensor if 0 in value.strides else restrided(tensor, value.strides)
            is_borrowed = laid_out is tensor and value in self._written
            given[value] = tensor.clone() if is_borrowed else laid_out
        args, kwargs = map_leaves(given.__getitem__, (node.args, node.kwargs), Value)
        results = paired(node.result, node.op(*args, **kwargs))
        return [*(tensor for _, tensor in results), *(given[value] for value in self._aside)]

    def __str__(self) -> str:
        return f"pure[{self.op}]"


@dataclasses.dataclass(frozen=True)
class Function:
    """Python code that a backend has put into its own copy of a graph. No pass sees one."""

    call: Callable[..., Any]
    # What it stands for.
    op: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __str__(self) -> str:
        return str(self.op or self.call)


KINDS = OpOverload, Draw, SeededDraw, Require, Rows, Pure, Function


class _Position(int):
    pass


def written_positions(node: Node) -> list[int]:
    """Returns the positions of the operands that it writes to. It may read other views of them."""
    if not node.writes:
        return []
    operands = node.operands
    op = node.op
    while isinstance(op, Rows):
        op = op.op
    positions = map(_Position, range(len(operands)))
    args, kwargs = with_leaves((node.args, node.kwargs), positions, Value)
    own_args = args[isinstance(op, (Draw, SeededDraw)) :]
    changed = operator(node.overload).written(own_args, kwargs, _Position)
    return sorted(map(int, [*changed, *(args[:1] if isinstance(op, SeededDraw) else ())]))


def written_values(node: Node) -> list[Value]:
    operands = node.operands
    return list(dict.fromkeys(operands[i] for i in written_positions(node)))


def targets(node: Node) -> list[Value]:
    """Returns its results, then the operands that it writes to and does not return."""
    returned = {value.storage for value in node.results}
    return [*node.results, *(v for v in written_values(node) if v.storage not in returned)]


def returned_operand(node: Node, result: Value) -> Value:
    """The written operand that this result is, or was before the node resized it."""
    candidates = [value for value in written_values(node) if value.storage is result.storage]
    return next((value for value in candidates if value.layout == result.layout), candidates[0])


def resized_storages(node: Node) -> set[object]:
    return {
        result.storage
        for result in node.results
        if result.storage in node.writes and returned_operand(node, result).layout != result.layout
    }
