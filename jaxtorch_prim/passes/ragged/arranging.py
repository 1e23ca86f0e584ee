"""Rules for operators that work on each element, along other axes, or only move elements."""

import math
from typing import Any

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node, Number, Value
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.passes.ragged.layout import Ragged, need
from jaxtorch_prim.passes.ragged.table import argument, rule, working_axes
from jaxtorch_prim.tracing.varying_types import slice_bounds

aten = torch.ops.aten


def unchanged(ragged: Ragged, node: Node) -> Any:
    """Runs the node on packed operands. The caller has checked that this keeps the rows apart."""
    need(all(ragged.axis(value) is not None for value in node.results))
    args, kwargs = ragged.arguments(node)
    return node.op(*args, **kwargs)


def tensors_of(node: Node) -> list[Value]:
    return [value for value in node.operands if not isinstance(value, Number)]


def formula(item: Any) -> Any:
    return item.formula if isinstance(item, Number) else item


def elementwise(ragged: Ragged, node: Node) -> Any:
    result = node.results[0]
    if len(ragged.axes(result)) > 1:
        is_alike = (v.shape == result.shape or not v.shape for v in node.operands)
        need(
            all(is_alike)
            and not any(not v.shape and ragged.batch.is_batched(v) for v in node.operands)
        )
        args, kwargs = map_leaves(ragged.batch.read, (node.args, node.kwargs), Value)
        return node.op(*args, **kwargs)
    axis = ragged.axis(result)
    size = None if axis is None else result.shape[axis]

    def aligned(value: Value) -> Any:
        operand = ragged.aligned(value, len(result.shape), axis, size)
        is_scalar = not value.shape and (
            ragged.batch.is_batched(value) or ragged.is_ragged(formula(value))
        )
        return operand.to(_promoted(node, value)) if is_scalar else operand

    args, kwargs = map_leaves(aligned, (node.args, node.kwargs), Value)
    if node.name.endswith("_backward"):
        # Some of those kernels do not broadcast.
        tensors = torch.broadcast_tensors(*leaves(args, torch.Tensor))
        args = with_leaves(args, tensors, torch.Tensor)
    # A number that differs between rows has become a tensor, which another overload takes.
    has_numbers = any(isinstance(v, Number) and ragged.is_ragged(v.formula) for v in node.operands)
    found = (node.op.overloadpacket if has_numbers else node.op)(*args, **kwargs)  # type: ignore[attr-defined]
    return found.to(result.dtype) if is_narrow(result.dtype) and len(node.results) == 1 else found


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether torch's kernels compute with it in float32, and round once at the end."""
    return dtype in (torch.float16, torch.bfloat16)


def _promoted(node: Node, scalar: Value) -> torch.dtype:
    """Returns the dtype that it is used in. With an axis for the rows it would promote more."""
    is_number = isinstance(scalar, Number)
    others = [v for v in tensors_of(node) if v.dtype != torch.bool and (v.shape or is_number)]
    if scalar.dtype == torch.bool or not others:
        return (
            torch.get_default_dtype()
            if is_number and scalar.dtype.is_floating_point
            else scalar.dtype
        )
    if is_narrow(node.results[0].dtype) and node.op in table.SCALES:
        return torch.float32
    # A narrow integer would wrap, where torch compares the number itself.
    need(others[0].dtype.itemsize > 2 or others[0].dtype.is_floating_point)
    like = torch.empty(1, dtype=others[0].dtype, device="meta")
    own = (
        scalar.formula.typical
        if isinstance(scalar, Number)
        else like.new_empty((), dtype=scalar.dtype)
    )
    return torch.result_type(like, own)


@rule(table.TRANSPOSES, "permute unsqueeze squeeze view_as_real")
def _moving_axes(ragged: Ragged, node: Node) -> Any:
    if node.name == "squeeze":
        # Its packed axis may have one element where no row's has.
        source = node.args[0]
        need(ragged.axis(source) is not None and ragged.axis(node.result) is not None)
        ones = [axis for axis in working_axes(node, len(source.shape)) if source.shape[axis] == 1]
        return (
            aten.squeeze.dims(ragged.batch.read(source), ones)
            if ones
            else aten.alias(ragged.batch.read(source))
        )
    return unchanged(ragged, node)


@rule(table.BY_DIM, "index_select index_add index_add_ index_copy index_copy_ roll")
def _along_other_axes(ragged: Ragged, node: Node) -> Any:
    tensors = [
        v
        for v in tensors_of(node)
        if v is not argument(node, "index") or node.name.startswith(("gather", "scatter"))
    ]
    is_new_axis = node.name in ("stack", "select_backward")
    like = node.results[0] if is_new_axis else tensors[0]
    axis = ragged.only_axis(like)
    need(axis not in working_axes(node, len(like.shape)))
    need(all(ragged.axis(value) is not None for value in tensors))
    if argument(node, "index") is not None and node.name != "select":
        # Such an operator accepts sizes that differ.
        need(all(v.shape[ragged.only_axis(v)] == like.shape[axis] for v in tensors))
    sizes = argument(node, "input_sizes") or ()
    others = (v for v in node.operands if v not in tensors and v not in sizes)
    need(not any(map(ragged.batch.is_batched, others)))
    return unchanged(ragged, node)


@rule(table.BY_LAST_AXES, "constant_pad_nd native_layer_norm convolution")
def _along_last_axes(ragged: Ragged, node: Node) -> Any:
    first = tensors_of(node)[0]
    count = table.BY_LAST_AXES.get(node.op)
    if node.name == "convolution":
        count = len(first.shape) - 1
    elif count is None:
        count = len(node.args[1]) // (2 if node.name == "constant_pad_nd" else 1)
    axis = ragged.only_axis(first)
    need(axis < len(first.shape) - count)
    others = [v for v in node.operands if ragged.batch.is_batched(v)]
    need(all(v.shape[: axis + 1] == first.shape[: axis + 1] for v in others))
    need(
        node.op not in table.BY_LAST_AXES
        or all(len(v.shape) >= len(first.shape) - 1 for v in others)
    )
    return unchanged(ragged, node)


@rule("mm.default addmm.default mv.default")
def _product(ragged: Ragged, node: Node) -> Any:
    left, right = node.args[-2:]
    axes = ragged.axis(left), ragged.axis(right)
    need(axes in ((0, None), (None, 1)))
    return unchanged(ragged, node)


@rule(table.RESHAPES)
def _reshape(ragged: Ragged, node: Node) -> Any:
    source, result = node.args[0], node.result
    before, after = ragged.axes(source), ragged.axes(result)
    if len(before) == len(after) == 1:
        outer = math.prod(source.shape[: before[0]]), math.prod(result.shape[: after[0]])
        if outer[0] == outer[1]:
            return ragged.batch.read(source).reshape(ragged.shape(result))
    return ragged.unflattened(ragged.flattened(source), result)


@rule("expand")
def _expand(ragged: Ragged, node: Node) -> Any:
    result = node.result
    axis = ragged.only_axis(result)
    operand = ragged.aligned(node.args[0], len(result.shape), axis, result.shape[axis])
    return operand.expand(ragged.shape(result))


@rule(table.FACTORIES)
def _filled(ragged: Ragged, node: Node) -> Any:
    fill = {"zeros": 0, "ones": 1}.get(node.name, argument(node, "fill_value") or 0)
    need(ragged.axes(node.result))
    return torch.full(
        ragged.shape(node.result),
        ragged.common(formula(fill)),
        dtype=node.result.dtype,
        device=node.result.device,
    )


@rule("arange")
def _arange(ragged: Ragged, node: Node) -> Any:
    start, step = (formula(argument(node, name)) for name in ("start", "step"))
    need(ragged.axes(node.result) and all(x is None or type(x) is int for x in (start, step)))
    places = ragged.segments(node.result.shape[0]).places
    return (places * (step or 1) + (start or 0)).to(node.result.device, node.result.dtype)


@rule("repeat")
def _repeat(ragged: Ragged, node: Node) -> Any:
    source, counts = node.args[0], [*map(formula, node.args[1])]
    axis = ragged.only_axis(node.result)
    need(len(counts) == len(source.shape))
    tensor = ragged.joined(source, axis)
    if counts[axis] != 1:
        segments, own = (ragged.segments(v.shape[axis]) for v in (node.result, source))
        places = segments.places % segments.spread(own.counts) + segments.spread(own.starts)
        tensor = tensor.index_select(axis, places)
    return tensor.repeat([1 if i == axis else ragged.common(n) for i, n in enumerate(counts)])


@rule("cat")
def _cat(ragged: Ragged, node: Node) -> Any:
    result = node.result
    (axis,) = working_axes(node, len(result.shape))
    need(ragged.axis(result) == axis)
    whole = torch.empty(ragged.shape(result), dtype=result.dtype, device=result.device)
    offsets = ragged.segments(result.shape[axis]).starts
    for piece in (piece for piece in node.args[0] if piece.shape != (0,)):
        own = ragged.segments(piece.shape[axis])
        places = own.spread(offsets - own.starts) + ragged.count_to(own.total)
        whole.index_copy_(axis, places, ragged.joined(piece, axis).to(result.dtype))
        offsets = offsets + own.counts
    return whole


def _sliced_places(ragged: Ragged, node: Node, whole: Value, part: Value, axis: int) -> Any:
    """Returns where the elements of a slice lie along the whole's joined axis."""
    start, end, step = (formula(argument(node, name)) for name in ("start", "end", "step"))
    need(type(step) is int)
    first, _ = slice_bounds(whole.shape[axis], start, end, step)
    own = ragged.segments(part.shape[axis])
    offsets = ragged.segments(whole.shape[axis]).starts + ragged.for_each_row(first)
    return own.spread(offsets) + own.places * step


@rule("slice.Tensor")
def _slice(ragged: Ragged, node: Node) -> Any:
    source, result = node.args[0], node.result
    (axis,) = working_axes(node, len(source.shape))
    if source.shape == result.shape and ragged.axes(source):
        return aten.alias(ragged.batch.read(source))
    places = _sliced_places(ragged, node, source, result, axis)
    return ragged.unjoined(ragged.joined(source, axis).index_select(axis, places), result, axis)


@rule("slice_backward")
def _slice_backward(ragged: Ragged, node: Node) -> Any:
    part, result = node.args[0], node.result
    (axis,) = working_axes(node, len(result.shape))
    if part.shape == result.shape and ragged.axes(part):
        return ragged.batch.read(part).clone()
    need(ragged.axis(result) in (axis, None))
    places, joined = _sliced_places(ragged, node, result, part, axis), ragged.joined(part, axis)
    shape = [
        *joined.shape[:axis],
        ragged.segments(result.shape[axis]).total,
        *joined.shape[axis + 1 :],
    ]
    return ragged.unjoined(joined.new_zeros(shape).index_copy_(axis, places, joined), result, axis)
