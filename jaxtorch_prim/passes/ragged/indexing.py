"""Rules for operators that take indices, and for those that select elements and so make sizes.

The indexed operand's rows are joined along the indexed axis, and each index gains the start of its
own row. An index out of range would then reach another row, so the graph checks them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Require
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.passes.positions import adds_whole_slices, axis_size
from jaxtorch_prim.passes.ragged.arranging import tensors_of, unchanged
from jaxtorch_prim.passes.ragged.layout import NoRule, Ragged, Segments, need
from jaxtorch_prim.passes.ragged.table import argument, rule, working_axes

_IN_RANGE = Require("An index is out of range.")


def _joined_index(
    ragged: Ragged, index: Value, size: Any, where: tuple[int, int, Any], *, wraps: bool
) -> torch.Tensor:
    """Returns an index into one row's axis of this size, as an index into the joined rows.

    `where` gives the rank of the indices, their ragged axis, and that axis's size.
    """
    key = index, size, where, wraps
    if key in ragged.memo:
        return ragged.memo[key]
    rank, axis, count = where
    segments, source = ragged.segments(count), ragged.segments(size)

    def along_axis(vector: torch.Tensor) -> torch.Tensor:
        return vector[(..., *[None] * (rank - axis - 1))]

    given = local = (
        ragged.aligned(index, *where) if ragged.is_ragged(count) else ragged.joined(index, axis)
    )
    # Broadcast indices stay so, which the scatter kernels are quicker for.
    for own in (i for i, step in enumerate(index.strides) if step == 0 and ragged.axes(index)):
        local = local if own == ragged.axis(index) else local.narrow(own, 0, 1)
    if axis_size(ragged.batch.producer, index) != size:
        is_ragged = ragged.is_ragged(size)
        limit = along_axis(segments.spread(source.counts)) if is_ragged else ragged.common(size)
        local = local + (local < 0) * limit if wraps else local
        ragged.recorder.check(_IN_RANGE, (local >= 0) & (local < limit))
    if (size, count) not in ragged.memo:
        ragged.memo[size, count] = segments.spread(source.starts)
    joined = local + along_axis(ragged.memo[size, count])
    joined = joined.expand(given.shape) if 0 in index.strides and ragged.axes(index) else joined
    if ragged.batch.producer(index) or not ragged.batch.is_batched(index):
        ragged.memo[key] = joined
    return joined


def _placed(ragged: Ragged, indices: Sequence[Value]) -> tuple[int, int, Any]:
    """Returns the rank of the broadcast indices, their ragged axis, and its size."""
    rank = max(len(index.shape) for index in indices)
    for index in indices:
        if (axis := ragged.axis(index)) is not None:
            return rank, axis + rank - len(index.shape), index.shape[axis]
    raise NoRule


def _updated(ragged: Ragged, node: Node, joined: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns the node's result, given its first operand's joined rows after the update."""
    target, recorder = node.args[0], ragged.recorder
    if not node.writes:
        return ragged.unjoined(joined, target, axis)
    whole = ragged.batch.read(target)
    is_view = recorder.value(joined).storage is recorder.value(whole).storage
    return whole if is_view else whole.copy_(ragged.unjoined(joined, target, axis))


def _by_equally_many(ragged: Ragged, node: Node, axis: int) -> torch.Tensor:
    """Each row has as many indices, into an axis that is ragged."""
    source, indices = node.args[:2]
    where = 1, 0, indices[axis].shape[0]
    index = _joined_index(ragged, indices[axis], source.shape[axis], where, wraps=True)
    whole = ragged.batch.read(source)
    if node.name == "index":
        return ragged.unjoined(whole.index_select(axis, index), node.result, axis)
    need(adds_whole_slices(node, axis))
    add = whole.index_add_ if node.writes else whole.index_add
    return add(axis, index, ragged.joined(node.args[2], axis))


@rule("index.Tensor index_put.default index_put_.default _index_put_impl_.default")
def _index(ragged: Ragged, node: Node) -> Any:
    source, indices = node.args[:2]
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    need(all(indices[axis].dtype in (torch.int64, torch.int32) for axis in axes))
    own, is_read = ragged.axis(source), node.name == "index"
    if axes == [own] and len(indices[own].shape) == 1 and not ragged.axes(indices[own]):
        return _by_equally_many(ragged, node, axes[0])
    if not any(ragged.batch.is_batched(indices[axis]) for axis in axes):
        need(own is not None and own not in axes)
        need(is_read or ragged.axes(node.args[2]) or not node.args[2].shape)
        return unchanged(ragged, node)
    where = rank, place, size = _placed(ragged, [indices[axis] for axis in axes])
    given = [index and ragged.aligned(index, *where) for index in indices]
    if is_read and not ragged.batch.is_batched(source):
        return node.op(ragged.batch.read(source), given)
    axis = axes[0] if own is None else own
    need(axis in axes)
    given[axis] = _joined_index(ragged, indices[axis], source.shape[axis], where, wraps=True)
    joined, is_single = ragged.joined(source, axis), len(axes) == rank == 1
    if is_read:
        return joined.index_select(axis, given[axis]) if is_single else node.op(joined, given)
    if is_single and adds_whole_slices(node, axis):
        add = joined.index_add_ if node.writes else joined.index_add
        return _updated(ragged, node, add(axis, given[axis], ragged.batch.read(node.args[2])), axis)
    # The indices' axes take the place of the indexed ones if those are adjacent, or else lead.
    place += axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    values = ragged.aligned(node.args[2], len(source.shape) - len(axes) + rank, place, size)
    need(len(node.args[2].shape) <= len(source.shape) - len(axes) + rank)
    return _updated(
        ragged, node, node.op(joined, given, values, *node.args[3:], **node.kwargs), axis
    )


@rule(
    "index_select.default index_add index_add_ index_copy index_copy_ index_reduce index_reduce_",
    "gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
)
def _along_dim(ragged: Ragged, node: Node) -> Any:
    source, index = node.args[0], argument(node, "index")
    (axis,) = working_axes(node, len(source.shape))
    is_read = node.name in ("index_select", "gather")
    is_vector = node.name.startswith("index")
    own = 0 if is_vector else axis
    need(source.shape and index.shape and len(tensors_of(node)) == len(node.operands))
    need(ragged.axis(index) in (own, None))
    if is_read and not ragged.batch.is_batched(source):
        return unchanged(ragged, node)
    others = tensors_of(node)[2:]
    need(is_vector or all(value.shape[axis] == index.shape[axis] for value in others))
    where = len(index.shape), own, index.shape[own]
    joined_index = _joined_index(ragged, index, source.shape[axis], where, wraps=False)
    rest = map_leaves(lambda value: ragged.joined(value, axis), node.args[3:], Value)
    result = node.op(ragged.joined(source, axis), axis, joined_index, *rest, **node.kwargs)
    return (
        ragged.unjoined(result, node.result, axis)
        if is_read
        else _updated(ragged, node, result, axis)
    )


@rule("embedding.default")
def _embedding(ragged: Ragged, node: Node) -> Any:
    need(not ragged.batch.is_batched(node.args[0]))
    return unchanged(ragged, node)


@rule("select.int")
def _select(ragged: Ragged, node: Node) -> Any:
    source, axis, position = node.args
    need(ragged.axis(source) == axis % len(source.shape) and type(position) is int)
    segments = ragged.segments(source.shape[axis])
    ragged.recorder.check(_IN_RANGE, segments.counts > max(position, -position - 1))
    places = segments.starts + (position if position >= 0 else segments.counts + position)
    return ragged.batch.read(source).index_select(axis, places).movedim(axis, 0)


# Selections.


@rule("nonzero.default")
def _nonzero(ragged: Ragged, node: Node) -> Any:
    mask, size = node.args[0], node.result.shape[0]
    need(ragged.is_ragged(size) and ragged.axis(mask) in (None, 0))
    found = ragged.batch.read(mask).nonzero()
    if ragged.axis(mask) is None:
        ragged.define(size, found[:, 0])
        return found[:, 1:]
    source = ragged.segments(mask.shape[0])
    segments = ragged.define(size, source.rows.index_select(0, found[:, 0]))
    found[:, 0].sub_(segments.spread(source.starts))
    return found


@rule("repeat_interleave.Tensor")
def _repeat_interleave(ragged: Ragged, node: Node) -> Any:
    counts, size = node.args[0], node.result.shape[0]
    need(ragged.is_ragged(size) and argument(node, "output_size") is None)
    source = ragged.segments(counts.shape[0])
    positions = torch.repeat_interleave(ragged.joined(counts, 0))
    ragged.define(size, source.rows.index_select(0, positions))
    return source.places.index_select(0, positions).to(node.result.dtype)


def _sorting_order(flat: torch.Tensor, segments: Segments, descending: bool) -> torch.Tensor:
    """Returns the positions that sort each row, and leave the rows in their order."""
    by_value = flat.argsort(stable=True, descending=descending)
    return by_value.index_select(0, segments.rows.index_select(0, by_value).argsort(stable=True))


@rule("sort.default sort.stable")
def _sort(ragged: Ragged, node: Node) -> Any:
    source = node.args[0]
    need(len(source.shape) == 1 and ragged.axes(source))
    flat, segments = ragged.batch.read(source), ragged.segments(source.shape[0])
    order = _sorting_order(flat, segments, argument(node, "descending"))
    return flat.index_select(0, order), order - segments.own_starts


@rule("_unique.default _unique2.default unique_consecutive.default")
def _unique(ragged: Ragged, node: Node) -> Any:
    source, results = node.args[0], node.result
    need(ragged.axes(results[0]) and (argument(node, "dim") is None or len(source.shape) == 1))
    need(argument(node, "sorted") is not False)
    flat, order = ragged.flattened(source), None
    segments = ragged.segments(math.prod(source.shape))
    if node.name != "unique_consecutive":
        order = _sorting_order(flat, segments, descending=False)
        flat = flat.index_select(0, order)
    is_first = (flat != flat.roll(1)) | (segments.places == 0)
    firsts = is_first.nonzero()[:, 0]
    own = ragged.define(results[0].shape[0], segments.rows.index_select(0, firsts))
    made = [flat.index_select(0, firsts)]
    made += [ragged.new((ragged.batch.size, 0), torch.int64) for _ in results[1:]]
    if argument(node, "return_inverse"):
        inverse = is_first.cumsum(0) - 1 - segments.spread(own.starts)
        inverse = (
            inverse if order is None else torch.empty_like(inverse).index_copy_(0, order, inverse)
        )
        made[1] = ragged.unflattened(inverse, results[1])
    if argument(node, "return_counts"):
        made[2] = torch.cat([firsts, ragged.new((1,), torch.int64, segments.total)])[1:] - firsts
    return made
