"""An operator that runs once for each row of a batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim.programs.operators import leaves, with_leaves


def restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor with these strides, copied if it has others."""
    if tensor.stride() == strides:
        return tensor
    result = tensor.new_empty_strided(tensor.shape, strides)
    # A broadcast axis holds one element, and may be written only once.
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[once] = tensor[once]
    return result


@dataclasses.dataclass(frozen=True)
class Rows:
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
