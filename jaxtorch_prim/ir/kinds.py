"""The closed set of things that a node can call, `KINDS`, and which operands a call writes to.

Each kind is called like the operator in it, so an interpreter needs to know only those that it
treats specially.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw, SeededDraw
from jaxtorch_prim.ir.formulas import FUNCTIONS
from jaxtorch_prim.ir.graph import Node, Value, paired
from jaxtorch_prim.ir.layouts import restrided
from jaxtorch_prim.ir.locations import note_location
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.ragged_rows import RaggedRows
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves


@dataclasses.dataclass(frozen=True)
class Require:
    """An operator that raises unless every element of its argument is `expected`."""

    message: str
    expected: int = True

    def __call__(self, found: torch.Tensor) -> None:
        if not (self.holds(found).all() if found.ndim else found.item() == self.expected):
            raise UnsupportedCodeError(self.message)

    def holds(self, found: Any) -> Any:
        """Takes and returns a tensor, or an array."""
        return found if self.expected is True else found == self.expected

    def __str__(self) -> str:
        return "require"


class BrokenAssumption(UnsupportedCodeError):
    """The call takes another path through the code than its graph does."""

    def __init__(self, message: str, expected: Any = None, found: Any = None) -> None:
        """`found` is the flag or integer of this call, or a tensor with those of its rows."""
        super().__init__(message)
        self.expected, self.found = expected, found


@dataclasses.dataclass(frozen=True)
class Assume(Require):
    """The rest of the graph is right only if this holds. It must raise before the call ends."""

    # Ends the sentence "It assumes that ...".
    claim: str = ""

    @staticmethod
    def that(claim: str, expected: int = True) -> "Assume":
        message = (
            f"The graph holds only if {claim}, and in this call that is false. backend='auto' "
            "takes the other path for such a call, and gives PyTorch's own result or error."
        )
        return Assume(message, expected, claim)

    def __call__(self, found: Any) -> None:
        """Takes a tensor, or the value of a `Number`."""
        if isinstance(found, torch.Tensor) and not found.ndim:
            found = found.item()
        if not (
            self.holds(found).all() if isinstance(found, torch.Tensor) else found == self.expected
        ):
            raise BrokenAssumption(self.message, self.expected, found)

    def __str__(self) -> str:
        return f"assume[{self.expected}]"


@dataclasses.dataclass(frozen=True)
class Measure:
    """Gives one size of a tensor, as a `Number`."""

    axis: int

    def __call__(self, tensor: torch.Tensor) -> int:
        return tensor.shape[self.axis]

    def __str__(self) -> str:
        return f"size[{self.axis}]"


@dataclasses.dataclass(frozen=True)
class Evaluate:
    """Computes a `Number` from others."""

    # From `Formula.as_function`.
    source: str

    @property
    def function(self) -> Callable[..., Any]:
        return _function_of(self.source)

    def __call__(self, *numbers: Any) -> Any:
        return self.function(*numbers)

    def __str__(self) -> str:
        return f"({self.source})"


_function_of = functools.lru_cache(maxsize=4096)(lambda source: eval(source, dict(FUNCTIONS)))


@dataclasses.dataclass(frozen=True)
class AssumeShape:
    """Checks a shape that the recording could only guess."""

    def __call__(self, tensor: torch.Tensor, shape: Sequence[int]) -> None:
        if tensor.shape != tuple(shape):
            raise BrokenAssumption(
                f"An operator gave the shape {list(tensor.shape)}, where the graph holds only for "
                f"{list(shape)}. backend='auto' takes another path for such a call."
            )

    def __str__(self) -> str:
        return "assume_shape"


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
        draw = within_rows(self)
        if isinstance(draw, Draw) and draw.may_replace_kernel and args[0] is not None:
            (keys, *own_args), own_kwargs = self._with_batch_axes(0, args, kwargs)
            if (drawn := draw.for_each_key(keys, own_args, own_kwargs)) is not None:
                return drawn
        operands = leaves((args, kwargs), torch.Tensor)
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

    def _with_batch_axes(self, axis: int, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the arguments with the axis of this loop, and of those inside it, on each one."""
        if None not in self.strides and not isinstance(self.op, Rows):
            return args, kwargs
        operands = [
            t.unsqueeze(axis).expand(*t.shape[:axis], self.size, *t.shape[axis:])
            if strides is None
            else t
            for t, strides in zip(leaves((args, kwargs), torch.Tensor), self.strides, strict=True)
        ]
        args, kwargs = with_leaves((args, kwargs), operands, torch.Tensor)
        if isinstance(self.op, Rows):
            return self.op._with_batch_axes(axis + 1, args, kwargs)
        return args, kwargs

    def __str__(self) -> str:
        return f"each_row[{self.op}]"


def within_rows(op: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what runs for one row."""
    return within_rows(op.op) if isinstance(op, Rows) else op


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
        try:
            with torch.set_grad_enabled(node.overload in table.NEEDS_GRAD_MODE):
                results = paired(node.result, node.op(*args, **kwargs))
        except Exception as error:
            note_location(error, node.location)
            raise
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


@dataclasses.dataclass(frozen=True, eq=False)
class Outside:
    """A JAX function that the torch code calls. Lowering inlines it, so libtorch never runs it."""

    # The same for each trace of the same function.
    name: str
    on_arrays: Callable[..., Any]
    # Only for a run ahead of time.
    on_tensors: Callable[..., Any]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self.on_tensors(*tensors)

    def __str__(self) -> str:
        return f"jax[{self.name}]"


def is_outside(op: Any) -> bool:
    return is_outside(op.op) if isinstance(op, (Rows, Pure)) else isinstance(op, Outside)


KINDS = (
    *(OpOverload, Draw, SeededDraw, Require, Rows, Pure, Function, Outside),
    *(Measure, Evaluate, AssumeShape, RaggedRows),
)


class _Position(int):
    pass


def written_positions(node: Node) -> list[int]:
    """Returns the positions of the operands that it writes to. It may read other views of them."""
    if not node.writes:
        return []
    operands = node.operands
    op = within_rows(node.op)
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
