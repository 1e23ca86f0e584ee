"""The few batching rules of our own, where torch has none or has no way to know better.

`summed` gives the sum of a value's rows. That is what a shared weight's gradient is, and folding
the batch into the contraction spares one gradient for each row.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from jaxtorch_prim._compat.torch_operators import CDIST_BACKWARD, EMBEDDING_BAG, TO_COPY, OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves

aten = torch.ops.aten

_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
# The attention kernels put their batch on an axis of the grid that ends here.
_LARGEST_GRID = 65535


class Batched(Protocol):
    """The graph that is being vectorised, as a rule sees it."""

    size: int

    def read(self, value: Value) -> torch.Tensor:
        """Returns the value, which has a batch axis only if `is_batched`."""

    def is_batched(self, value: Value) -> bool: ...

    def rows(self, value: Value) -> torch.Tensor:
        """Returns the value with a batch axis, whether or not its rows differ."""

    def shape(self, value: Value) -> list[Any]:
        """Returns one row's shape, as torch takes it."""

    def total(self, value: Value) -> torch.Tensor:
        """Returns the sum of its rows, where possible without computing them one by one."""


def torch_rule_is_wrong(node: Node, is_batched: Callable[[Value], bool]) -> bool:
    """The cases in which `torch.vmap` is known to differ from a loop, without an error."""
    if not isinstance(node.op, OpOverload):
        return False
    name, operands = operator(node.op).name, node.operands
    if node.op in table.INDEX_PUTS:
        # After a slice, it puts the values' axes in the wrong order.
        return None in operator(node.op).argument("indices", node.args, node.kwargs)
    if name == "embedding":
        # It joins the tables, so an index that is out of range reads another row's table.
        return all(map(is_batched, operands))
    if name in ("index_fill", "index_fill_"):
        # It fills one tensor once for each row's value, and lets an index stray into another row.
        return any(map(is_batched, operands[1:]))
    if name == "roll":
        # It rolls the batch of scalars.
        return not operands[0].shape
    if node.has_wider_statistics and name.endswith("_backward"):
        # It leaves out the weight, from which the kernel tells the statistics' dtype.
        return True
    if node.op in table.ATTENTION_BACKWARD and _has_dropout(node):
        # It draws its forward pass's mask again, by each element's place in the batch.
        return True
    if node.op in table.BATCHES_WRONGLY:
        return True
    # A 0-d operand promotes as a scalar does, and stops doing so once it has a batch axis.
    is_mixed = len({value.dtype for value in operands} - {torch.bool}) > 1
    has_scalars = any(is_batched(value) and not value.shape for value in operands)
    return is_mixed and has_scalars and torch.Tag.pointwise in node.op.tags


def _has_dropout(node: Node) -> bool:
    return bool(operator(node.overload).argument("dropout_p", node.args, node.kwargs))


def batched(graph: Batched, node: Node) -> Any:
    """The node's result with a batch axis, or None to leave it to torch."""
    if node.op is aten.as_strided.default:
        source, value = node.args[0], node.result
        step = graph.read(source).stride(0)
        return graph.read(source).as_strided(
            (graph.size, *value.shape), (step, *value.strides), value.offset
        )
    if node.op is EMBEDDING_BAG:
        return _batched_tables(graph, node)
    if node.op in table.CPU_ATTENTION:
        return _batched_attention(graph, node)
    if node.op in table.GPU_ATTENTION or node.op in table.GPU_ATTENTION_BACKWARD:
        return _batched_gpu_attention(graph, node)
    if node.op is aten.linalg_lu_solve.default:
        return _batched_lu_solve(graph, node)
    if node.op is aten.native_dropout_backward.default:
        return node.op(*map(graph.rows, node.args[:2]), node.args[2])
    if node.op is aten.log_sigmoid_backward.default:
        # The kernel shapes its result like the cotangent, and warns if that is broadcast.
        return node.op(*map(graph.rows, node.args))
    if node.op is CDIST_BACKWARD:
        # Torch's rule reads a cotangent as if the points had a batch axis too.
        rank = len(node.args[0].shape)
        args = map_leaves(lambda value: _aligned(graph, value, rank).contiguous(), node.args, Value)
        return node.op(*args)
    return for_any_sizes(graph, node)


def for_any_sizes(graph: Batched, node: Node) -> Any:
    """As `batched`, for a node whose sizes may depend on values that all rows share."""
    if node.op is aten.addmm.default and not node.kwargs:
        bias, left, right = node.args
        if len(bias.shape) == 1 and not graph.is_batched(bias) and not graph.is_batched(right):
            product = torch.addmm(
                graph.read(bias), graph.read(left).flatten(0, 1), graph.read(right)
            )
            return product.view(graph.size, *graph.shape(node.result))
        if node.result.is_varying:
            return torch.baddbmm(_aligned(graph, bias, 2), graph.rows(left), graph.rows(right))
    if node.op is aten.mm.default and any(value.is_varying for value in node.operands):
        left, right = node.args
        if graph.is_batched(right):
            return torch.bmm(graph.rows(left), graph.rows(right))
        product = graph.read(left).flatten(0, 1) @ graph.read(right)
        return product.view(graph.size, *graph.shape(node.result))
    if node.op in table.SMOOTH_BACKWARD and not any(map(graph.is_batched, node.operands[1:])):
        # Many directions at one point, whose slope is computed once.
        point = map_leaves(graph.read, node.args[1:], Value)
        ones = torch.ones_like(leaves(point, torch.Tensor)[0])
        if node.result.dtype in (torch.float32, torch.float64) and ones.ndim == len(
            node.result.shape
        ):
            return graph.read(node.args[0]) * node.op(ones, *point, **node.kwargs)
    if node.op in table.INDEX_PUTS and _fills_a_mask(node):
        target, (mask,), value = node.args[:3]
        rank = len(target.shape)
        flags = graph.rows(mask)[(..., *[None] * (rank - len(mask.shape)))]
        filled = torch.where(flags, _aligned(graph, value, rank), graph.rows(target))
        return graph.read(target).copy_(filled) if node.writes else filled
    if node.op in table.INDEXES_ALONG_DIM and not graph.is_batched(node.args[2]):
        return _with_shared_index(graph, node)
    # Many of torch's rules take only plain sizes.
    if any(value.is_varying for value in (*node.operands, *node.results)):
        if node.name in ("index", "index_put", "index_put_"):
            return _with_shared_indices(graph, node)
        if node.op in table.BY_DIM:
            return _along_next_axis(graph, node)
    return None


def _along_next_axis(graph: Batched, node: Node) -> Any:
    """Runs it on all rows, with each axis that it names one further back."""
    info, tensors = operator(node.op), [v for v in node.operands if type(v) is Value]
    name = "dim" if "dim" in info.positions else "dims"
    axes = info.argument(name, node.args, node.kwargs)
    ranks = {len(value.shape) for value in tensors}
    if axes in (None, [], ()) or 0 in ranks or (len(ranks) > 1 and node.name != "select_scatter"):
        return None
    args, kwargs = map_leaves(
        lambda value: graph.rows(value) if type(value) is Value else graph.read(value),
        (node.args, node.kwargs),
        Value,
    )
    named = dict(zip(info.positions, args, strict=False)) | kwargs
    named[name] = map_leaves(lambda axis: axis + (axis >= 0), axes, int)
    if "input_sizes" in named:
        named["input_sizes"] = [graph.size, *named["input_sizes"]]
    positional = [named.pop(key) for key in list(info.positions)[: len(args)]]
    return node.op(*positional, **named)


def _with_shared_indices(graph: Batched, node: Node) -> torch.Tensor | None:
    source, indices, *rest = node.args
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [indices[axis] for axis in axes]
    is_adjacent = axes[-1] - axes[0] == len(axes) - 1
    if not is_adjacent or any(graph.is_batched(v) or v.dtype.itemsize == 1 for v in given):
        return None
    if rest:
        rank = len(source.shape) - len(axes) + max(len(index.shape) for index in given)
        if len(rest[0].shape) > rank:
            return None
        rest[0] = _aligned(graph, rest[0], rank)
    return node.op(graph.rows(source), [None, *map_leaves(graph.read, indices, Value)], *rest)


def _fills_a_mask(node: Node) -> bool:
    """Whether it is `x[mask] = scalar`."""
    target, indices, value, *accumulates = node.args
    is_mask = len(indices) == 1 and indices[0].dtype == torch.bool
    is_scalar = not value.shape and value.device == target.device
    return (
        is_mask and is_scalar and not any(accumulates) and node.name in ("index_put", "index_put_")
    )


def _with_shared_index(graph: Batched, node: Node) -> torch.Tensor | None:
    source, axis, index, *others = node.args
    if not all(value.shape for value in node.operands) or len(node.operands) != 2 + len(others):
        return None
    rows = map(graph.rows, others)
    axis = axis % len(source.shape) + 1
    return node.op(graph.rows(source), axis, graph.read(index), *rows, **node.kwargs)


def _aligned(graph: Batched, value: Value, rank: int) -> torch.Tensor:
    """Its rows, with axes of size 1 in front of each row's own, up to that rank."""
    return graph.rows(value)[(slice(None), *[None] * (rank - len(value.shape)))]


def _batched_tables(graph: Batched, node: Node) -> Any:
    """Sums over the same rows of many tables, as a sparse product has, take one wide table."""
    tables, *others = node.operands
    if any(map(graph.is_batched, others)) or operator(node.op).argument(
        "mode", node.args, node.kwargs
    ):
        return None
    args, kwargs = map_leaves(graph.read, (node.args[1:], node.kwargs), Value)
    wide = graph.rows(tables).transpose(0, 1).flatten(1).contiguous()
    sums, *workspaces = node.op(wide, *args, **kwargs)
    if any(x.shape != like.shape for x, like in zip(workspaces, node.result[1:], strict=True)):
        return None
    sums = sums.unflatten(1, (graph.size, tables.shape[1])).transpose(0, 1)
    return [sums, *(x.expand(graph.size, *x.shape) for x in workspaces)]


def _batched_lu_solve(graph: Batched, node: Node) -> torch.Tensor:
    """The kernel steps between factors by the stride of their last batch axis, even of size 1."""
    factors, pivots, right = node.args
    rank, given = len(node.result.shape), (graph.read(factors), graph.read(pivots))
    if graph.is_batched(factors) or graph.is_batched(pivots):
        columns = _aligned(graph, factors, rank).mT.clone(memory_format=torch.contiguous_format)
        given = columns.mT, _aligned(graph, pivots, rank - 1).contiguous()
    return node.op(*given, _aligned(graph, right, rank), **node.kwargs)


def _batched_attention(graph: Batched, node: Node) -> Any:
    """Attention has a batch axis of its own, which the new one is folded into."""
    count = node.args[0].shape[0]
    mask = node.kwargs.get("attn_mask")

    def folded(value: Value) -> torch.Tensor:
        rows = graph.rows(value)
        if value is mask:
            shape = (1,) * (4 - len(value.shape)) + value.shape
            rows = rows.reshape(graph.size, *shape).expand(graph.size, count, *shape[1:])
        rows = rows.flatten(0, 1)
        # The kernel reads its last axis as if it were dense.
        return rows if rows.stride(-1) == 1 or rows.dim() < 4 else rows.contiguous()

    args, kwargs = map_leaves(folded, (node.args, node.kwargs), Value)
    return [result.unflatten(0, (graph.size, count)) for result in node.op(*args, **kwargs)]


def _batched_gpu_attention(graph: Batched, node: Node) -> Any:
    """As `_batched_attention`. With dropout a row's mask depends on its place in the batch."""
    assert node.overload is not None
    argument = functools.partial(
        operator(node.overload).argument, args=node.args, kwargs=node.kwargs
    )
    count = node.args[0].shape[0]
    if _has_dropout(node) or graph.size * count > _LARGEST_GRID:
        return None

    def folded(value: Value) -> torch.Tensor:
        if value is argument("attn_bias"):
            rows = _aligned(graph, value, 4)
            rows = rows.expand(graph.size, count, *rows.shape[2:]).flatten(0, 1)
            if rows.stride(-1) == 1 and not any(step % 8 for step in rows.stride()[:-1]):
                return rows
            # The kernels need each of its rows to start at an aligned address.
            return aten.constant_pad_nd(rows, [0, -rows.shape[-1] % 8])[..., : rows.shape[-1]]
        if len(value.shape) < 3:
            return graph.read(value)  # A seed.
        if value is not argument("out") and value is not argument("logsumexp"):
            rows = graph.rows(value).flatten(0, 1)
            return rows if rows.stride(-1) == 1 else rows.contiguous()
        # The backward kernels take these to be laid out as the forward ones left them.
        order = [0, *(axis for axis in value.memory_order if axis)]
        rows = graph.rows(value).flatten(0, 1).permute(order).contiguous()
        return rows.permute(sorted(range(len(order)), key=order.__getitem__))

    def unfolded(like: Any, result: Any) -> Any:
        if not isinstance(like, Value):
            return result
        if len(like.shape) < 3:
            return result.expand(graph.size, *like.shape)
        return result.unflatten(0, (graph.size, count))

    args, kwargs = map_leaves(folded, (node.args, node.kwargs), Value)
    return [*map(unfolded, node.result, node.op(*args, **kwargs))]


def summed(graph: Batched, node: Node, value: Value) -> torch.Tensor | None:
    """The sum of the rows of one of the node's results, or None if there is no shorter way."""
    op, args = node.op, node.args
    if op in table.LINEAR:
        return op(graph.total(args[0]), *map_leaves(graph.read, args[1:], Value), **node.kwargs)
    if op in table.RESHAPES:
        return graph.total(args[0]).reshape(graph.shape(value))
    if op is aten.add.Tensor and len(node.operands) == 2 and type(args[1]) is Value:
        return op(graph.total(args[0]), graph.total(args[1]), **node.kwargs)
    # Not from float16, in which the sum could overflow.
    if op is TO_COPY and args[0].dtype in _WIDE_RANGE:
        return op(graph.total(args[0]), **node.kwargs)
    if op is aten.mm.default:
        left, right = graph.rows(args[0]), graph.rows(args[1])
        return left.transpose(0, 1).flatten(1, 2) @ right.flatten(0, 1)
    # With scale_grad_by_freq, counts would run across rows.
    if op is aten.embedding_dense_backward.default and not args[4]:
        return op(graph.rows(args[0]).contiguous(), graph.rows(args[1]).contiguous(), *args[2:])
    is_convolution = op is aten.convolution_backward.default
    if is_convolution and value is not node.result[0] and not graph.is_batched(args[2]):
        mask = [result is value for result in node.result]
        cotangent, image = (graph.rows(operand).flatten(0, 1) for operand in args[:2])
        return op(cotangent, image, graph.read(args[2]), *args[3:-1], mask)[mask.index(True)]
    return None
