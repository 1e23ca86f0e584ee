"""How a batch holds values whose sizes differ from row to row.

An axis is *ragged* if its size follows from a symbol that each row finds for itself. A value with
one such axis is *packed*: its rows lie end to end along that axis, which keeps its place. So an
operator that works along other axes needs no change. With several, each row is flattened first.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from jaxtorch_prim._compat.torch_operators import READ_SCALAR
from jaxtorch_prim.ir.formulas import FUNCTIONS, Formula, terms_of
from jaxtorch_prim.ir.graph import Node, Number, Value
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.symbolic_numbers import formula_of, symbolic


class NoRule(Exception):
    """The node is left to a loop over the rows."""


def need(condition: Any) -> None:
    if not condition:
        raise NoRule


class Batch(Protocol):
    """The graph that is being vectorised."""

    size: int

    def read(self, value: Value) -> Any: ...

    def is_batched(self, value: Value) -> bool: ...

    def rows(self, value: Value) -> torch.Tensor: ...

    def producer(self, value: Value) -> Node | None:
        """Returns the node that made it, unless something writes to it."""


def _either_way(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a commutative function that takes its tensor in either place."""
    return lambda a, b: function(a, b) if isinstance(a, torch.Tensor) else function(b, a)


def _rounded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x).long()


def _as_in_python(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Python computes floats in double precision, where torch would take its default dtype."""

    def is_float(x: Any) -> bool:
        return x.is_floating_point() if isinstance(x, torch.Tensor) else type(x) is float

    def widened(*args: Any) -> Any:
        if name in ("truediv", "float") or any(map(is_float, args)):
            return function(*(x.double() if isinstance(x, torch.Tensor) else x for x in args))
        return function(*args)

    return function if name == "choose" else widened


_OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": _either_way(torch.clamp_max),
    "max": _either_way(torch.clamp_min),
    "float": lambda x: x if isinstance(x, torch.Tensor) else float(x),
    "both": torch.logical_and,
    "either": torch.logical_or,
    "is_not": torch.logical_not,
    "choose": torch.where,
    **{name: _rounded(getattr(torch, name)) for name in ("floor", "ceil", "trunc")},
}
_ON_TENSORS = {name: _as_in_python(name, f) for name, f in (FUNCTIONS | _OWN_FUNCTIONS).items()}


class Segments:
    """Where each row lies along a packed axis. Each fact is computed when it is first needed."""

    def __init__(self, ragged: "Ragged", size: Any, rows: torch.Tensor | None = None) -> None:
        """`size` is one row's. `rows` is given for the axis that a selection has made."""
        self._ragged, self.size, self._given_rows = ragged, size, rows
        self._positions: dict[Any, torch.Tensor] = {}

    @functools.cached_property
    def total(self) -> Any:
        """The length of the packed axis."""
        ragged = self._ragged
        if self._given_rows is not None:
            return self._given_rows.shape[0]
        total = 0
        for factors, count in terms_of(self.size).items():
            own = [factor for factor in factors if ragged.is_ragged(factor)]
            if len(own) > 1 or (own and own[0].text not in ragged.selected):
                return ragged.read_size(self.counts.sum())
            rows = ragged.segments(own[0]).total if own else ragged.batch.size
            others = math.prod(factor for factor in factors if factor not in own)
            total = total + count * ragged.common(others) * rows
        return total

    @functools.cached_property
    def counts(self) -> torch.Tensor:
        if self._given_rows is not None:
            return self._bounds[1:] - self._bounds[:-1]
        return self._ragged.for_each_row(self.size)

    @functools.cached_property
    def _bounds(self) -> torch.Tensor:
        return torch.searchsorted(self.rows, self._ragged.count_to(self._ragged.batch.size + 1))

    @functools.cached_property
    def starts(self) -> torch.Tensor:
        if self._given_rows is not None:
            return self._bounds[:-1]
        if not self._ragged.is_ragged(self.size):
            return self._ragged.count_to(self._ragged.batch.size) * self._ragged.common(self.size)
        return self.counts.cumsum(0) - self.counts

    @functools.cached_property
    def rows(self) -> torch.Tensor:
        """Each element's row."""
        if self._given_rows is not None:
            return self._given_rows
        return torch.repeat_interleave(self.counts, output_size=self.total)

    @functools.cached_property
    def own_starts(self) -> torch.Tensor:
        """For each element, where its row starts."""
        return self.spread(self.starts)

    @functools.cached_property
    def places(self) -> torch.Tensor:
        """Each element's position in its own row."""
        return self._ragged.count_to(self.total) - self.own_starts

    def spread(self, by_row: torch.Tensor) -> torch.Tensor:
        """Gives each element its row's entry."""
        return by_row.index_select(0, self.rows)

    def flat_positions(self, outer: Any) -> torch.Tensor:
        """For `outer` packed axes, one after another: the positions once each row is flattened."""
        key = formula_of(outer)
        if key not in self._positions:
            turns = self._ragged.count_to(outer).unsqueeze(1)
            shifts = self.starts * (outer - 1) + turns * self.counts
            positions = shifts.index_select(1, self.rows) + self._ragged.count_to(self.total)
            self._positions[key] = positions.reshape(-1)
        return self._positions[key]


class Ragged:
    """What the symbols of one row's graph have become in the batch's."""

    def __init__(self, batch: Batch, recorder: Recorder, symbols: set[str]) -> None:
        """`symbols` are those that differ between rows."""
        self.batch, self.recorder, self._symbols = batch, recorder, symbols
        # For a symbol that all rows share, its formula in the batch's graph.
        self.shared: dict[str, Any] = {}
        # For each of the others: either it comes from a selection, or here are its values.
        self.selected: set[str] = set()
        self.values: dict[str, torch.Tensor] = {}
        self._segments: dict[Any, Segments] = {}
        self._numbers: dict[Any, torch.Tensor] = {}
        # For rules that compute something from an operand once.
        self.memo: dict[Any, Any] = {}

    # Sizes.

    def is_ragged(self, size: Any) -> bool:
        return isinstance(size, Formula) and not self._symbols.isdisjoint(size.symbols)

    def common(self, size: Any) -> Any:
        """Returns a number that all rows share, as torch takes it."""
        if not isinstance(size, Formula):
            return size
        need(not self.is_ragged(size))
        return symbolic(self.recorder.sizes, size.substituted(self.shared))

    def note_shared(self, row_shape: Any, shape: Any) -> None:
        """Takes a result that has no rows, with the symbols that its node may have made."""
        for old, new in zip(row_shape, shape, strict=True):
            if isinstance(old, Formula) and old.symbols == (old.text,):
                self.shared.setdefault(old.text, new)

    def for_each_row(self, number: Any) -> torch.Tensor:
        if number not in self._numbers:
            if self.is_ragged(number):
                values = {name: self._value(name) for name in number.symbols}
                found = number.on(values, _ON_TENSORS)
            else:
                found = self.new((self.batch.size,), torch.int64, self.common(number))
            self._numbers[number] = found
        return self._numbers[number]

    def _value(self, name: str) -> Any:
        if name in self.selected:
            return self._segments[name].counts
        if name in self.values:
            return self.values[name]
        return self.new(
            (self.batch.size,), torch.int64, symbolic(self.recorder.sizes, self.shared[name])
        )

    def segments(self, size: Any) -> Segments:
        key = size.text if isinstance(size, Formula) else size
        if key not in self._segments:
            self._segments[key] = Segments(self, size)
        return self._segments[key]

    def define(self, symbol: Any, rows: torch.Tensor) -> Segments:
        """Takes the row of each element that a selection has found."""
        need(self.is_ragged(symbol))
        self.selected.add(symbol.text)
        self._segments[symbol.text] = Segments(self, symbol, rows)
        return self._segments[symbol.text]

    def read_size(self, count: torch.Tensor) -> Any:
        sizes = self.recorder.sizes
        symbol = sizes.new_symbol()
        sizes.define(symbol, READ_SCALAR, self.recorder.value(count))
        return symbolic(sizes, symbol)

    def count_to(self, end: Any) -> torch.Tensor:
        key = "arange", formula_of(end)
        if key not in self.memo:
            self.memo[key] = torch.arange(end, device=self.recorder.device)
        return self.memo[key]

    def new(self, shape: Any, dtype: torch.dtype, fill: Any = 0) -> torch.Tensor:
        return torch.full(shape, fill, dtype=dtype, device=self.recorder.device)

    # Values.

    def axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if self.is_ragged(size)]

    def axis(self, value: Value) -> int | None:
        """Returns its one ragged axis, if it has one."""
        axes = self.axes(value)
        need(len(axes) < 2)
        return axes[0] if axes else None

    def only_axis(self, value: Value) -> int:
        axes = self.axes(value)
        need(len(axes) == 1)
        return axes[0]

    def touches(self, node: Node) -> bool:
        """Whether the node has a size or a number that differs between rows."""
        return bool(self._symbols) and any(
            self.is_ragged(value.formula) if isinstance(value, Number) else self.axes(value)
            for value in (*node.operands, *node.results)
        )

    def shape(self, value: Value) -> list[Any]:
        """Returns the shape that holds a ragged value, or one row of any other."""
        if len(self.axes(value)) > 1:
            return [self.segments(math.prod(value.shape)).total]
        return [*map(self.packed_size, value.shape)]

    def packed_size(self, size: Any) -> Any:
        return self.segments(size).total if self.is_ragged(size) else self.common(size)

    def arguments(self, node: Node) -> tuple[Any, dict[str, Any]]:
        """Returns those for packed operands, in which a ragged size is the packed axis's."""

        def packed(value: Value) -> Any:
            if isinstance(value, Number):
                return self.packed_size(value.formula)
            need(self.axis(value) is not None or not self.batch.is_batched(value))
            return self.batch.read(value)

        return map_leaves(packed, (node.args, node.kwargs), Value)

    def joined(self, value: Value, axis: int) -> torch.Tensor:
        """Returns its rows end to end along this axis, whether or not that is ragged."""
        if (own := self.axis(value)) is not None:
            need(own == axis)
            return self.batch.read(value)
        return self.batch.rows(value).movedim(0, axis).flatten(axis, axis + 1)

    def unjoined(self, tensor: torch.Tensor, like: Value, axis: int) -> torch.Tensor:
        if self.axis(like) is not None:
            return tensor
        sizes = [*map(self.common, like.shape)]
        return tensor.reshape(*sizes[:axis], self.batch.size, *sizes[axis:]).movedim(axis, 0)

    def aligned(self, value: Value, rank: int, axis: int | None, size: Any) -> Any:
        """Returns an operand that broadcasts with a value of this rank, ragged axis and its size.

        With no axis, that value has a leading one for the rows.
        """
        missing = rank - len(value.shape)
        if (own := self.axis(value)) is not None:
            need(own + missing == axis)
            return self.batch.read(value)
        need(axis is None or axis < missing or value.shape[axis - missing] == 1)
        if not self.batch.is_batched(value):
            return self.batch.read(value)
        rows = self.batch.read(value)[(slice(None), *[None] * missing)]
        if axis is None:
            return rows
        return self.segments(size).spread(rows.select(axis + 1, 0)).movedim(0, axis)

    def flattened(self, value: Value) -> torch.Tensor:
        """Returns each row's elements in row-major order, one row after another."""
        axes = self.axes(value)
        tensor = self.batch.read(value) if axes else self.batch.rows(value)
        if len(axes) != 1 or math.prod(value.shape[: axes[0]]) == 1:
            return tensor.reshape(-1)
        positions, inner = self._flat_positions(value, axes[0])
        pieces = tensor.reshape(positions.shape[0], inner)
        return torch.empty_like(pieces).index_copy_(0, positions, pieces).reshape(-1)

    def unflattened(self, flat: torch.Tensor, like: Value) -> torch.Tensor:
        axes = self.axes(like)
        if not axes:
            return flat.reshape(self.batch.size, *self.shape(like))
        if len(axes) == 1 and math.prod(like.shape[: axes[0]]) != 1:
            positions, inner = self._flat_positions(like, axes[0])
            flat = flat.reshape(positions.shape[0], inner).index_select(0, positions)
        return flat.reshape(self.shape(like))

    def _flat_positions(self, value: Value, axis: int) -> tuple[torch.Tensor, Any]:
        outer, inner = math.prod(value.shape[:axis]), math.prod(value.shape[axis + 1 :])
        positions = self.segments(value.shape[axis]).flat_positions(self.common(outer))
        return positions, self.common(inner)
