"""Vectorises one node with ragged operands, results or numbers: by a rule, or else in a loop."""

import dataclasses
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.graph import Node, Number, Value, paired
from jaxtorch_prim.ir.kinds import returned_operand, targets, written_positions
from jaxtorch_prim.ir.ragged_rows import FLAT, NUMBER, SHARED, STACKED, RaggedRows
from jaxtorch_prim.ir.trees import map_leaves, with_leaves
from jaxtorch_prim.passes.ragged import arranging, indexing, reducing  # noqa: F401 (they fill the table)
from jaxtorch_prim.passes.ragged.layout import NoRule, Ragged
from jaxtorch_prim.passes.ragged.table import rules_for


def is_elementwise(node: Node) -> bool:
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
    if not ragged.batch.is_batched(value) and not axes:
        return SHARED
    return (
        NUMBER if isinstance(value, Number) else FLAT if axes[1:] else axes[0] if axes else STACKED
    )


def _in_a_loop(ragged: Ragged, node: Node) -> Any:
    recorder, made = ragged.recorder, targets(node)
    if node.addresses_by_stride:
        raise TracingError(f"{node.op} counts from the start of a row's storage")
    sizes = (size for value in node.results for size in value.shape if ragged.is_ragged(size))
    known = ragged.selected | ragged.values.keys()
    new = [
        *dict.fromkeys(
            size
            for size in sizes
            if size.terms is None and size.text[0] == "s" and size.text not in known
        )
    ]

    def row_shape(value: Value) -> list[Any]:
        return [
            None
            if size in new
            else ragged.for_each_row(size)
            if ragged.is_ragged(size)
            else ragged.common(size)
            for size in value.shape
        ]

    def blank(value: Value) -> torch.Tensor:
        form = _form(ragged, value)
        if form in (SHARED, STACKED):
            shape = [ragged.batch.size, *ragged.shape(value)]
        elif any(size in new for size in value.shape):
            total = recorder.sizes.new_symbol()
            shape = (
                [total if size in new else ragged.common(size) for size in value.shape]
                if form != FLAT
                else [total]
            )
        else:
            shape = ragged.shape(value)
        return recorder.blank(value.row_major(recorder.sizes.as_formulas(shape)))

    tensors = [
        value
        for value in node.operands
        if _form(ragged, value) != SHARED or not isinstance(value, Number)
    ]
    written = [tensors.index(node.operands[i]) for i in written_positions(node)]
    returned = [
        returned_operand(node, v) if v.storage in node.writes and v in node.results else v
        for v in made
    ]
    loop = RaggedRows(
        node.op,
        ragged.batch.size,
        tuple(_form(ragged, value) for value in tensors),
        tuple(max(_form(ragged, value), STACKED) for value in made),
        tuple(written),
        tuple(tensors.index(value) for value in made[len(node.results) :]),
        map_leaves(lambda _: True, node.result, Value),
    )
    args, kwargs = map_leaves(ragged.batch.read, (node.args, node.kwargs), Value)
    kwargs |= {"shapes": [*map(row_shape, tensors)], "result_shapes": [*map(row_shape, made)]}
    holders = [*map(blank, made)]
    places = [
        (i, axis) for i, v in enumerate(made) for axis, size in enumerate(v.shape) if size in new
    ]
    counts = Value((), (), 0, torch.int64, recorder.device, None).row_major((ragged.batch.size,))
    holders += [recorder.blank(dataclasses.replace(counts, storage=object())) for _ in places]
    recorder.emit(loop, args, kwargs, lambda: holders or None)
    for (i, axis), found in zip(places, holders[len(made) :], strict=True):
        size: Formula = made[i].shape[axis]  # type: ignore[assignment]
        ragged.values.setdefault(size.text, found)
    results = [
        ragged.batch.read(target).copy_(tensor) if target.storage in node.writes else tensor
        for target, tensor in zip(returned, holders, strict=False)
    ]
    return with_leaves(node.result, results, Value)
