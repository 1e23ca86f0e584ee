"""A graph: the operators that PyTorch ran, in order, with in-place writes left as they were."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import LAZY_ZEROS, NEG_VIEW, OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir import sizes
from jaxtorch_prim.ir.formulas import Formula, typical
from jaxtorch_prim.ir.locations import Location
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import leaves, map_leaves

aten = torch.ops.aten


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor in a graph. Values with the same `storage` are views of one another.

    Any size may be a symbol (see `sizes`) or a `Formula`. Nothing changes a Value or a Node. They
    are not frozen only because a frozen dataclass takes three times as long to make.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage: object

    @property
    def layout(self) -> tuple[object, ...]:
        """Everything about it but its storage."""
        return self.shape, self.strides, self.offset, self.dtype, self.device

    @property
    def is_varying(self) -> bool:
        """Whether its shape depends on values."""
        return Formula in map(type, self.shape)

    @property
    def symbols(self) -> list[str]:
        """Those that its shape follows from."""
        return [name for size in leaves(self.shape, Formula) for name in size.symbols]

    @property
    def span(self) -> int:
        """How many elements of its storage lie from the start up to its last one."""
        return sizes.span(self.shape, self.strides, self.offset)

    @property
    def memory_order(self) -> tuple[int, ...]:
        """Its axes, from the one with the longest stride."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether it covers the start of its storage, with no gap and no overlap."""
        return self._is_packed(self.memory_order)

    @property
    def is_row_major(self) -> bool:
        return self._is_packed(range(len(self.shape)))

    def in_storage(self, storage: object) -> "Value":
        return Value(self.shape, self.strides, self.offset, self.dtype, self.device, storage)

    def permuted(self, order: Sequence[int]) -> "Value":
        shape, strides = (tuple(axes[i] for i in order) for axes in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def row_major(self, shape: Sequence[int] | None = None) -> "Value":
        """Returns a value like it, or of another shape, that is row-major in a new storage."""
        shape = self.shape if shape is None else tuple(shape)
        return Value(shape, sizes.contiguous_strides(shape), 0, self.dtype, self.device, object())

    def on_meta(self) -> torch.Tensor:
        """Returns a tensor with its layout, and no memory. A formula has its typical value."""
        shape, strides = ([*map(typical, axes)] for axes in (self.shape, self.strides))
        size = sizes.span(shape, strides, typical(self.offset))
        with no_dispatch_modes():
            whole = torch.empty(size, dtype=self.dtype, device="meta")
            return whole.as_strided(shape, strides, typical(self.offset) if size else 0)

    def _is_packed(self, order: Sequence[int]) -> bool:
        step = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return 0 in self.shape
            step *= self.shape[axis]
        return self.offset == 0


@dataclasses.dataclass(eq=False, slots=True)
class Number(Value):
    """A Python number that a graph computes, such as the size of a selection. It is no tensor."""

    formula: Formula

    @property
    def symbols(self) -> list[str]:
        return list(self.formula.symbols)

    @staticmethod
    def of(formula: Formula) -> "Number":
        dtype = {int: torch.int64, float: torch.float64, bool: torch.bool}[formula.kind]
        return Number((), (), 0, dtype, torch.device("cpu"), object(), formula)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One call. Its arguments and result hold a Value wherever the real ones hold a tensor."""

    # An instance of one of `kinds.KINDS`.
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    # The storages that it changes.
    writes: frozenset[object] = frozenset()
    # For errors. None for a call that cannot fail, and for one that a pass has added.
    location: Location | None = None
    # The Values in its arguments, and in its result. Every pass reads them, so they are kept.
    operands: list[Value] = dataclasses.field(init=False)
    results: list[Value] = dataclasses.field(init=False)
    # The results that are no view of an operand.
    allocations: list[Value] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.operands = leaves((self.args, self.kwargs) if self.kwargs else self.args, Value)
        self.results = self.allocations = leaves(self.result, Value)
        for operand in self.operands:
            for result in self.results:
                if result.storage is operand.storage:
                    self.allocations = [v for v in self.allocations if v is not result]

    def renamed(self, names: Mapping[Value, Value]) -> "Node":
        """Returns the node with these Values in place of its own."""
        if names.keys().isdisjoint(self.operands) and names.keys().isdisjoint(self.results):
            return self

        def rename(value: Value) -> Value:
            return names.get(value, value)

        args, result = map_leaves(rename, self.args, Value), map_leaves(rename, self.result, Value)
        kwargs = self.kwargs and map_leaves(rename, self.kwargs, Value)
        return Node(self.op, args, kwargs, result, self.writes, self.location)

    @property
    def is_check(self) -> bool:
        """Whether it is there only for the error that it may raise."""
        return not self.writes and not self.results

    @property
    def overload(self) -> OpOverload | None:
        """The torch operator that it runs, under any seeding or looping."""
        op: Any = self.op
        while op is not None and not isinstance(op, OpOverload):
            op = getattr(op, "op", None)
        return op

    @property
    def name(self) -> str:
        """That operator's name, if it is one of ATen's. Otherwise empty."""
        op = self.overload
        return operator(op).name if op is not None and op.namespace == "aten" else ""

    @property
    def addresses_by_stride(self) -> bool:
        return self.op in table.BY_STRIDES

    @property
    def has_wider_statistics(self) -> bool:
        """Whether it is a norm in mixed precision, whose statistics are wider than traced.

        On the CPU the real kernels give them the weights' dtype, and the fake ones the input's.
        """
        is_on_cpu = self.overload in table.NORMS and self.args[0].device.type == "cpu"
        return is_on_cpu and len({value.dtype for value in self.operands}) > 1

    @property
    def is_foreign(self) -> bool:
        """Whether it runs code that is not PyTorch's own: a `torch.library` operator."""
        return (op := self.overload) is not None and op.namespace not in ("aten", "prims")


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order that they run. None writes to an input or to a constant."""

    inputs: list[Value]
    constants: dict[Value, torch.Tensor]
    nodes: list[Node]
    outputs: list[Value]

    @property
    def written(self) -> set[object]:
        return {storage for node in self.nodes for storage in node.writes}

    @functools.cached_property
    def is_varying(self) -> bool:
        """Whether some size or argument in it depends on values."""
        results = (value for node in self.nodes for value in node.results)
        return any(type(value) is Number or value.is_varying for value in results)

    @property
    def addressed_by_stride(self) -> set[object]:
        """The storages that some node reads by explicit strides, so whose layout is meaningful."""
        return {
            value.storage
            for node in self.nodes
            if node.addresses_by_stride
            for value in node.operands
        }

    @property
    def has_lazy_values(self) -> bool:
        """Whether a tensor's memory may lack its values: conjugated, negated or all zeros."""
        return (
            any(value.dtype.is_complex for value in self.values())
            or any(node.op is NEG_VIEW or node.op is LAZY_ZEROS for node in self.nodes)
            or any(tensor.is_neg() for tensor in self.constants.values())
        )

    def values(self) -> Iterator[Value]:
        yield from self.inputs
        yield from self.constants
        for node in self.nodes:
            yield from node.results

    def __str__(self) -> str:
        names = {value: f"v{i}" for i, value in enumerate(dict.fromkeys(self.values()))}

        def declare(values: Any) -> str:
            return ", ".join([f"{names[v]}: {Spec.of(v)}" for v in values])

        def show(item: Any) -> str:
            if isinstance(item, Value):
                return names[item]
            return (
                f"[{', '.join(map(show, item))}]" if isinstance(item, (list, tuple)) else repr(item)
            )

        lines = [f"{declare([value])} = constant" for value in self.constants]
        for node in self.nodes:
            shown = [*map(show, node.args)]
            for name, item in node.kwargs.items():
                shown.append(f"{name}={show(item)}")
            target = f"{declare(node.results)} = " if node.results else ""
            lines.append(f"{target}{node.op}({', '.join(shown)})")
        lines.append(f"return {', '.join(names[value] for value in self.outputs)}")
        return "\n    ".join([f"def graph({declare(self.inputs)}):", *lines])


def paired(values: Any, tensors: Any) -> list[tuple[Value, Any]]:
    """Matches a node's result with a computed one, which may hold tensors where it has None."""
    if isinstance(values, Value):
        return [(values, tensors)]
    if not isinstance(values, (list, tuple)):
        return []
    return [pair for v, t in zip(values, tensors, strict=True) for pair in paired(v, t)]


def mark_literal(constant: torch.Tensor) -> None:
    vars(constant)["is_literal"] = True
    if constant.is_cuda:
        # Calls on any stream will read it, and none of them waits for this one.
        torch.cuda.current_stream(constant.device).synchronize()


def is_literal(constant: torch.Tensor) -> bool:
    """Whether a constant belongs to its graph alone, and is no weight or captured tensor."""
    return "is_literal" in vars(constant)


def contents_digest(tensor: torch.Tensor) -> bytes:
    """Returns a digest of the bits, which tell 0.0 from -0.0 and find NaN equal to itself."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return hashlib.blake2b(dense.view(-1).view(torch.uint8).numpy().data).digest()
