"""Rules for operators that combine the elements along a ragged axis."""

import math
from typing import Any

import torch

from jaxtorch_prim.ir.graph import Node, Value, paired
from jaxtorch_prim.ir.kinds import Require
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.passes.ragged.arranging import is_narrow
from jaxtorch_prim.passes.ragged.layout import Ragged, Segments, need
from jaxtorch_prim.passes.ragged.losses import MEAN, NO_REDUCTION
from jaxtorch_prim.passes.ragged.table import argument, rule, working_axes

aten = torch.ops.aten

_NOT_EMPTY = Require("The largest or smallest of no elements was asked for.")


def _by_elements(ragged: Ragged, node: Node) -> tuple[torch.Tensor, Segments, list[int]]:
    """Returns the operand with its packed axis first, and the other axes that the node reduces."""
    source = node.args[0]
    axes = working_axes(node, len(source.shape))
    need(ragged.axes(source) and not ragged.axes(node.results[0]))
    if len(ragged.axes(source)) > 1:
        need(len(axes) == len(source.shape))
        return ragged.batch.read(source), ragged.segments(math.prod(source.shape)), []
    own = ragged.axes(source)[0]
    others = [axis + (axis < own) for axis in axes if axis != own]
    return ragged.batch.read(source).movedim(own, 0), ragged.segments(source.shape[own]), others


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if is_narrow(tensor.dtype) else tensor


def _row_sums(ragged: Ragged, elements: torch.Tensor, segments: Segments) -> torch.Tensor:
    """Adds in double precision, since a running sum loses more than torch's pairwise one."""
    if elements.is_floating_point():
        elements = elements.double()
    sums = elements.new_zeros((ragged.batch.size, *elements.shape[1:]))
    return sums.index_add_(0, segments.rows, elements)


def _row_extremes(ragged: Ragged, elements: torch.Tensor, segments: Segments, how: str) -> Any:
    rows = segments.rows[(..., *[None] * (elements.ndim - 1))].expand(elements.shape)
    found = elements.new_zeros((ragged.batch.size, *elements.shape[1:]))
    return found.scatter_reduce_(0, rows, elements, how, include_self=False)


def _as_result(ragged: Ragged, by_row: torch.Tensor, result: Value) -> torch.Tensor:
    return by_row.to(result.dtype).reshape(ragged.batch.size, *ragged.shape(result))


@rule(
    "sum.default sum.dim_IntList mean.default mean.dim count_nonzero linalg_vector_norm.default",
    "any.default any.dim any.dims all.default all.dim all.dims _is_all_true.default",
)
def _sum(ragged: Ragged, node: Node) -> Any:
    elements, segments, others = _by_elements(ragged, node)
    need(argument(node, "dim") != [] or node.name in ("sum", "mean"))
    is_all = node.name in ("all", "_is_all_true")
    if is_all or node.name in ("any", "count_nonzero"):
        elements = (elements == 0 if is_all else elements != 0).long()
    elif node.name == "linalg_vector_norm":
        need(argument(node, "ord") == 2 and elements.is_floating_point())
        elements = elements.double().square()
    else:
        elements = _widened(elements.to(node.result.dtype))
    sums = _row_sums(ragged, elements.sum(others) if others else elements, segments)
    if node.name == "mean":
        counts = segments.counts * math.prod(elements.shape[axis] for axis in others)
        sums = sums / counts[(..., *[None] * (sums.ndim - 1))]
    elif is_all or node.name == "any":
        sums = sums == 0 if is_all else sums != 0
    return _as_result(
        ragged, sums.sqrt() if node.name == "linalg_vector_norm" else sums, node.result
    )


@rule("amax.default amin.default max.default min.default")
def _extreme(ragged: Ragged, node: Node) -> Any:
    elements, segments, others = _by_elements(ragged, node)
    how = "amax" if node.name.endswith("max") else "amin"
    ragged.recorder.check(_NOT_EMPTY, segments.counts > 0)
    elements = getattr(elements, how)(others) if others else elements
    return _as_result(ragged, _row_extremes(ragged, elements, segments, how), node.result)


@rule("var.correction std.correction logsumexp.default")
def _spread(ragged: Ragged, node: Node) -> Any:
    elements, segments, others = _by_elements(ragged, node)
    need(elements.is_floating_point())
    elements = elements.double()

    def total(terms: torch.Tensor) -> torch.Tensor:
        return _row_sums(ragged, terms.sum(others, keepdim=True) if others else terms, segments)

    if node.name == "logsumexp":
        largest = elements.amax(others, keepdim=True) if others else elements
        shift = _row_extremes(ragged, largest, segments, "amax").nan_to_num(0, 0, 0)
        found = total((elements - segments.spread(shift)).exp()).log() + shift
        return _as_result(ragged, found, node.result)
    correction = argument(node, "correction")
    need(not isinstance(correction, Value))
    counts = segments.counts * math.prod(elements.shape[axis] for axis in others)
    counts = counts[(..., *[None] * (elements.ndim - 1))].double()
    squares = total((elements - segments.spread(total(elements) / counts)).square())
    found = squares / (counts - (1 if correction is None else correction)).clamp_min(0)
    return _as_result(ragged, found.sqrt() if node.name == "std" else found, node.result)


@rule("dot.default mv.default")
def _dot(ragged: Ragged, node: Node) -> Any:
    left, right = node.args
    need(ragged.axis(left) == len(left.shape) - 1 and ragged.axis(right) == 0)
    products = (_widened(ragged.batch.read(left)) * ragged.batch.read(right)).movedim(-1, 0)
    sums = _row_sums(ragged, products, ragged.segments(right.shape[0]))
    return _as_result(ragged, sums, node.result)


@rule("_softmax.default _log_softmax.default")
def _softmax(ragged: Ragged, node: Node) -> Any:
    source = node.args[0]
    (axis,) = working_axes(node, len(source.shape))
    need(ragged.axis(source) == axis)
    segments = ragged.segments(source.shape[axis])
    elements = ragged.batch.read(source).movedim(axis, 0).double()
    shifted = elements - segments.spread(_row_extremes(ragged, elements, segments, "amax"))
    logarithms = shifted - segments.spread(_row_sums(ragged, shifted.exp(), segments).log())
    result = logarithms.exp() if node.name == "_softmax" else logarithms
    return result.to(node.result.dtype).movedim(0, axis)


@rule("cumsum.default")
def _cumsum(ragged: Ragged, node: Node) -> Any:
    """One running sum through all rows is exact only for integers."""
    source = node.args[0]
    need(len(source.shape) == 1 and ragged.axes(source) and node.result.dtype == torch.int64)
    sums = ragged.batch.read(source).cumsum(0, dtype=torch.int64)
    before = torch.cat([sums.new_zeros(1), sums])
    return sums - before.index_select(0, ragged.segments(source.shape[0]).own_starts)


@rule("native_layer_norm_backward.default")
def _layer_norm_backward(ragged: Ragged, node: Node) -> Any:
    source, normalised = node.args[1:3]
    axis, outer = ragged.only_axis(source), len(source.shape) - len(normalised)
    need(axis < outer and not node.has_wider_statistics)
    args, _ = ragged.arguments(node)
    segments = ragged.segments(source.shape[axis])

    def for_weight(terms: torch.Tensor, result: Value | None) -> torch.Tensor | None:
        terms = _widened(terms).movedim(axis, 0)
        terms = terms.sum(list(range(1, outer))) if outer > 1 else terms
        sums = _row_sums(ragged, terms, segments)
        return None if result is None else _as_result(ragged, sums, result)

    scaled = _widened(args[0]) * (_widened(args[1]) - args[3]) * args[4]
    own = _on_packed_operands(ragged, node)[0]
    return own, for_weight(scaled, node.result[1]), for_weight(args[0], node.result[2])


@rule("nll_loss_forward.default")
def _nll_loss(ragged: Ragged, node: Node) -> Any:
    need(ragged.axis(node.args[0]) == ragged.axis(node.args[1]) == 0)
    (scores, labels, weights, reduction, ignored), _ = ragged.arguments(node)
    losses, _ = node.op(scores, labels, weights, NO_REDUCTION, ignored)
    if reduction == NO_REDUCTION:
        return losses, losses.new_zeros(ragged.batch.size)
    # Each label's weight is its loss where every score is -1.
    counted, _ = node.op(
        scores.new_full((), -1).expand(scores.shape), labels, weights, NO_REDUCTION, ignored
    )
    segments = ragged.segments(node.args[0].shape[0])
    total, count = (_row_sums(ragged, terms, segments) for terms in (losses, counted))
    return [x.to(losses.dtype) for x in (total / count if reduction == MEAN else total, count)]


@rule("nll_loss_backward.default")
def _nll_loss_backward(ragged: Ragged, node: Node) -> Any:
    cotangent, scores, labels, weights, reduction, ignored, count = node.args
    need(ragged.axis(scores) == 0 and not (weights and ragged.batch.is_batched(weights)))
    if reduction == NO_REDUCTION:
        each = ragged.batch.read(cotangent)
    else:
        by_row = ragged.batch.rows(cotangent)
        by_row = by_row / ragged.batch.rows(count) if reduction == MEAN else by_row
        each = ragged.segments(scores.shape[0]).spread(by_row)
    operands = map_leaves(ragged.batch.read, (scores, labels, weights), Value)
    return node.op(each, *operands, NO_REDUCTION, ignored, each.new_zeros(()))


def summed(ragged: Ragged, node: Node, value: Value) -> torch.Tensor | None:
    """Returns the sum of the rows of a result, if that is the node itself on packed operands."""
    axes = [ragged.axes(operand) for operand in node.operands]
    if node.op in (aten.mm.default, aten.mv.default):
        is_sum = axes == [[1], [0]]
    elif node.op in (aten.sum.default, aten.sum.dim_IntList):
        is_sum = len(axes[0]) == 1
    elif node.op is aten.native_layer_norm_backward.default:
        is_sum = axes[0] == [0] and not any(map(ragged.batch.is_batched, node.operands[4:]))
    else:
        is_embedding = node.op is aten.embedding_dense_backward.default
        # With scale_grad_by_freq, counts would run across rows.
        is_sum = is_embedding and not node.args[4] and len(axes[0]) == 1 and axes[0] == axes[1]
    if not is_sum:
        return None
    return dict(paired(node.result, _on_packed_operands(ragged, node)))[value]


def _on_packed_operands(ragged: Ragged, node: Node) -> Any:
    """One call serves each of its results."""
    if node not in ragged.memo:
        args, kwargs = ragged.arguments(node)
        ragged.memo[node] = node.op(*args, **kwargs)
    return ragged.memo[node]
