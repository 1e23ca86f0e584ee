"""Vectorises one node with ragged operands, results or numbers: by a rule, or else in a loop."""

from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.graph import Node, Number, Value, paired
from jaxtorch_prim.ir.kinds import returned_operand, targets, written_positions
from jaxtorch_prim.ir.ragged_rows import FLAT, NUMBER, SHARED, STACKED, RaggedRows
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.passes.ragged import arranging, indexing, reducing  # noqa: F401 (they fill the table)
from jaxtorch_prim.passes.ragged.layout import NoRule, Ragged
from jaxtorch_prim.passes.ragged.losses import NO_REDUCTION
from jaxtorch_prim.passes.ragged.table import argument, rules_for


def is_elementwise(node: Node) -> bool:
    if node.op in table.POINTWISE_LOSSES:
        return argument(node, "reduction") == NO_REDUCTION
    is_tagged = isinstance(node.op, OpOverload) and torch.Tag.pointwise in node.op.tags
    return is_tagged or node.op in table.ELEMENTWISE


def vectorised(ragged: Ragged, node: Node) -> Any:
    rules = [arranging.elementwise] if is_elementwise(node) else rules_for(node)
    recorder = ragged.recorder
    for rule in rules if "out" not in node.kwargs else ():
        first = len(recorder.nodes)
        try:
            result = rule(ragged, node)
            _check_types(ragged, node, result)
        except (NoRule, RuntimeError, TypeError, ValueError, IndexError):
            given = {
                recorder.value(ragged.batch.read(v)).storage for v in arranging.tensors_of(node)
            }
            if any(not given.isdisjoint(new.writes) for new in recorder.nodes[first:]):
                raise TracingError(f"{node.op} has no rule for ragged rows") from None
        else:
            return result
    return _in_a_loop(ragged, node)


def _check_types(ragged: Ragged, node: Node, result: Any) -> None:
    for value, tensor in paired(node.result, result):
        rank = 1 if len(ragged.axes(value)) > 1 else len(value.shape) + (not ragged.axes(value))
        if (tensor.ndim, tensor.dtype) != (rank, value.dtype):
            raise NoRule


def _form(ragged: Ragged, value: Value) -> int:
    axes = ragged.axes(value)
    if axes:
        return FLAT if axes[1:] else axes[0]
    if not ragged.batch.is_batched(value):
        return SHARED
    return NUMBER if isinstance(value, Number) else STACKED


def _in_a_loop(ragged: Ragged, node: Node) -> Any:
    if node.addresses_by_stride:
        raise TracingError(f"{node.op} counts from the start of a row's storage")
    made, known = targets(node), ragged.selected | ragged.values.keys()
    # The sizes that the node itself finds, in the order in which the loop returns them.
    sizes = (size for value in made for size in leaves(value.shape, Formula))
    new = [
        s for s in sizes if ragged.is_ragged(s) and s.symbols == (s.text,) and s.text not in known
    ]
    # A number that all rows share is no tensor in the batch either.
    tensors = [v for v in node.operands if not isinstance(v, Number) or ragged.batch.is_batched(v)]
    loop = RaggedRows(
        node.op,
        ragged.batch.size,
        forms=tuple(_form(ragged, value) for value in tensors),
        result_forms=tuple(max(_form(ragged, value), STACKED) for value in made),
        written=tuple(tensors.index(node.operands[i]) for i in written_positions(node)),
        appended=tuple(tensors.index(value) for value in made[len(node.results) :]),
        wanted=map_leaves(lambda _: True, node.result, Value),
    )
    args, kwargs = map_leaves(ragged.batch.read, (node.args, node.kwargs), Value)
    kwargs["shapes"] = [_row_shapes(ragged, value, new) for value in tensors]
    kwargs["result_shapes"] = [_row_shapes(ragged, value, new) for value in made]
    results = [_blank(ragged, value, new) for value in made]
    count = Value((), (), 0, torch.int64, ragged.recorder.device, None)
    counts = [_blank(ragged, count, new) for _ in new]
    ragged.recorder.emit(loop, args, kwargs, lambda: [*results, *counts] or None)
    ragged.values |= {size.text: found for size, found in zip(new, counts, strict=True)}
    for position, value in enumerate(made):
        if value.storage in node.writes:
            target = returned_operand(node, value) if value in node.results else value
            results[position] = ragged.batch.read(target).copy_(results[position])
    return with_leaves(node.result, results, Value)


def _row_shapes(ragged: Ragged, value: Value, new: list[Formula]) -> list[Any]:
    """Returns its shape in each row, as `RaggedRows` takes that."""

    def by_row(size: Any) -> Any:
        return ragged.for_each_row(size) if ragged.is_ragged(size) else ragged.common(size)

    return [None if size in new else by_row(size) for size in value.shape]


def _blank(ragged: Ragged, value: Value, new: list[Formula]) -> torch.Tensor:
    """Returns a fake tensor that holds all its rows."""
    sizes, axes = ragged.recorder.sizes, ragged.axes(value)
    if not axes:
        shape = [ragged.batch.size, *ragged.shape(value)]
    elif not any(size in new for size in value.shape):
        shape = ragged.shape(value)
    elif axes[1:]:
        shape = [sizes.new_symbol()]
    else:
        shape = [sizes.new_symbol() if size in new else ragged.common(size) for size in value.shape]
    return ragged.recorder.blank(value.row_major(sizes.as_formulas(shape)))
