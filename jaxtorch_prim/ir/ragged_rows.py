"""An operator that runs once for each row of a batch whose rows differ in size."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir.trees import leaves, with_leaves

# How a tensor holds its rows. Any other form is the axis along which they lie end to end.
SHARED, NUMBER, STACKED, FLAT = -4, -3, -2, -1

# Each size is a number, a tensor with one for each row, or None if only a result can show it.
Shape = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class RaggedRows:
    """It writes to copies of the operands, and returns those. See `passes/ragged/layout.py`."""

    op: Callable[..., Any]
    size: int
    # For each tensor operand, and for each result.
    forms: tuple[int, ...]
    result_forms: tuple[int, ...]
    # The operands that the operator writes to, and those of them that it does not return.
    written: tuple[int, ...]
    appended: tuple[int, ...]
    # The operator's result, with True for each tensor that is wanted.
    wanted: Any = dataclasses.field(hash=False)

    def __call__(
        self, *args: Any, shapes: Sequence[Shape], result_shapes: Sequence[Shape], **kwargs: Any
    ) -> list[torch.Tensor] | None:
        """Returns the results, and then each row's value for each size that was unknown."""
        operands = leaves((args, kwargs), torch.Tensor)
        columns = [*map(self._rows, operands, self.forms, shapes)]
        results = []
        for index in range(self.size):
            row = [column[index] for column in columns]
            for position in self.written:
                row[position] = row[position].clone()
            row_args, row_kwargs = with_leaves((args, kwargs), row, torch.Tensor)
            made = _wanted(self.wanted, self.op(*row_args, **row_kwargs))
            results.append([*made, *(row[position] for position in self.appended)])
        joined, found = [], []
        for position, (form, shape) in enumerate(
            zip(self.result_forms, result_shapes, strict=True)
        ):
            rows = [row[position] for row in results]
            self._check(rows, shape)
            joined.append(_joined(rows, form))
            for axis in (axis for axis, size in enumerate(shape) if size is None):
                found.append(torch.tensor([row.shape[axis] for row in rows], device=rows[0].device))
        return [*joined, *found] or None

    def _by_row(self, shape: Shape) -> list[Any]:
        sizes = [s.tolist() if isinstance(s, torch.Tensor) else [s] * self.size for s in shape]
        return list(zip(*sizes, strict=True)) if sizes else [()] * self.size

    def _rows(self, tensor: torch.Tensor, form: int, shape: Shape) -> Sequence[Any]:
        if form == SHARED:
            return [tensor] * self.size
        if form in (NUMBER, STACKED):
            return tensor.tolist() if form == NUMBER else tensor.contiguous().unbind()
        shapes = self._by_row(shape)
        if form == FLAT:
            return [*map(torch.reshape, tensor.split([*map(math.prod, shapes)]), shapes)]
        # Contiguous, so that any view of a row can be taken.
        return [row.contiguous() for row in tensor.split([s[form] for s in shapes], form)]

    def _check(self, rows: Sequence[torch.Tensor], shape: Shape) -> None:
        for row, expected in zip(rows, self._by_row(shape), strict=True):
            pairs = zip(row.shape, expected, strict=False)
            if row.ndim != len(expected) or any(b is not None and a != b for a, b in pairs):
                raise UnsupportedCodeError(
                    f"{self.op} gave the shape {list(row.shape)}, where the graph holds only for "
                    f"{list(expected)}. backend='auto' takes another path for such a call."
                )

    def __str__(self) -> str:
        return f"each_ragged_row[{self.op}]"


def _wanted(marks: Any, result: Any) -> list[torch.Tensor]:
    if not isinstance(marks, (list, tuple)):
        return [result] if marks is True and isinstance(result, torch.Tensor) else []
    return [tensor for pair in zip(marks, result, strict=True) for tensor in _wanted(*pair)]


def _joined(rows: list[torch.Tensor], form: int) -> torch.Tensor:
    if form == STACKED:
        return torch.stack(rows)
    return torch.cat([row.reshape(-1) for row in rows]) if form == FLAT else torch.cat(rows, form)
