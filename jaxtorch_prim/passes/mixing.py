"""Finds code whose rows depend on one another, although its results' shapes do not show it.

The same code is traced for a whole batch and for one shard. A dimension whose size differs between
the two holds rows, wherever the code has moved it. No operator may work along it, do away with it,
or compute with its size.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value, is_literal
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves


def mixing_operator(whole: Graph, shard: Graph, batched: Iterable[int]) -> Node | None:
    """A node that mixes the rows of these inputs on their way to a result, if one shows."""
    suspects = {
        ours
        for ours, theirs in _counterparts(whole, shard)
        if _loses_rows(ours, theirs)
        or _extents(ours) != _extents(theirs)
        or _numbers(ours, whole) != _numbers(theirs, shard)
    }
    suspects.update(_joining_single_rows(whole, shard))
    # For values and written storages that depend on rows: the node that mixed them, if any has.
    origins: dict[object, Node | None] = dict.fromkeys(whole.inputs[i] for i in batched)

    def inherited(values: Iterable[object]) -> list[Node | None]:
        return [origins[key] for key in values if key in origins]

    for node in whole.nodes:
        found = inherited([*node.operands, *(value.storage for value in node.operands)])
        if (
            found
            and node.overload not in table.SHAPE_ONLY
            and node.overload not in table.RANDOM_LIKE
        ):
            origin = next(filter(None, found), node if node in suspects else None)
            origins.update(dict.fromkeys([*node.results, *node.writes], origin))
    outputs = [*whole.outputs, *(value.storage for value in whole.outputs)]
    return next(filter(None, inherited(outputs)), None)


def _counterparts(whole: Graph, shard: Graph) -> Iterator[tuple[Node, Node]]:
    """The n-th use of an operator in each, unless their counts differ, as in a loop over rows."""
    uses: dict[object, tuple[list[Node], list[Node]]] = collections.defaultdict(lambda: ([], []))
    for side, graph in enumerate((whole, shard)):
        for node in graph.nodes:
            if node.op is node.overload and node.results and not node.is_foreign:
                uses[node.op][side].append(node)
    for ours, theirs in uses.values():
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)


def _joining_single_rows(whole: Graph, shard: Graph) -> Iterator[Node]:
    """In a loop over rows, the nodes that compute with two of them, as a recurrent layer does."""
    rows: dict[Value, int] = {}
    for ours, theirs in _counterparts(whole, shard):
        if ours.name == "unbind" and len(ours.results) != len(theirs.results):
            rows.update((value, row) for row, value in enumerate(ours.results))
    for node in whole.nodes:
        found = {rows[value] for value in node.operands if value in rows}
        # These put rows side by side again.
        if not found or node.op in table.JOINS:
            continue
        if len(found) > 1:
            yield node
        rows.update(dict.fromkeys(node.results, min(found)))


def _is_inexact(node: Node) -> bool:
    """Integers and flags that depend on the batch are mostly offsets, counts and guards."""
    dtype = node.results[0].dtype
    return dtype.is_floating_point or dtype.is_complex


def _loses_rows(ours: Node, theirs: Node) -> bool:
    shape = ours.results[0].shape
    # The pieces of `unbind` and `split` still hold every row between them.
    if isinstance(ours.result, list) or shape != theirs.results[0].shape or not _is_inexact(ours):
        return False
    operands = zip(ours.operands, theirs.operands, strict=False)
    return any(
        a.shape != b.shape and 0 < math.prod(shape) < math.prod(a.shape) for a, b in operands
    )


def _numbers(node: Node, graph: Graph) -> str:
    """The scalars and literals in a piece of arithmetic. As text, in which NaN equals itself."""
    assert node.overload is not None
    if torch.Tag.pointwise not in node.overload.tags or not _is_inexact(node):
        return ""
    numbers = [*leaves((node.args, node.kwargs), int), *leaves((node.args, node.kwargs), float)]
    constants = (graph.constants[value] for value in node.operands if value in graph.constants)
    literals = [tensor for tensor in constants if is_literal(tensor) and tensor.numel()]
    ranges = [[x.item() for x in t.real.double().aminmax()] for t in literals]
    return repr((numbers, ranges))


def _where_over(least: int, sizes: Sequence[int], widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size, width in zip(sizes, widths, strict=False) if abs(width) > least)


def _extents(node: Node) -> tuple[int, ...]:
    """The sizes of the dimensions that it works along."""
    assert node.overload is not None
    info = operator(node.overload)

    def argument(name: str) -> Any:
        return info.argument(name, node.args, node.kwargs)

    if along := table.ALONG_FIXED_DIM.get(info.op):
        position, dim = along
        return (node.args[position].shape[dim],)
    if info.op in table.FUSED_ATTENTION:
        return (argument("key").shape[-2],)
    if info.op in table.BATCH_NORMS and argument("training"):
        return node.args[0].shape[:1] + node.args[0].shape[2:]
    if info.name == "native_group_norm":
        return argument("C") // argument("group"), argument("HxW")
    if info.op in table.LINEAR_ALGEBRA or (info.name in ("tril", "triu") and _is_inexact(node)):
        return node.args[0].shape[-2:]
    if info.name == "renorm":
        shape = node.args[0].shape
        return tuple(size for i, size in enumerate(shape) if i != argument("dim") % len(shape))
    if info.name == "constant_pad_nd" and _is_inexact(node):
        # Rows added at the end move none of the others.
        return _where_over(0, node.args[0].shape[::-1], argument("pad")[::2])
    if info.name == "convolution":
        return _where_over(1, node.args[0].shape[2:], node.args[1].shape[2:])
    if rank := table.POOLING.get(info.op):
        shape, window = node.args[0].shape[-rank:], list(argument("kernel_size"))
        return _where_over(1, shape, window * len(shape))
    if "normalized_shape" in info.positions:
        return tuple(argument("normalized_shape"))
    if info.op not in table.ALONG_DIM and torch.Tag.reduction not in node.overload.tags:
        return ()
    shape, dims = node.args[0].shape, argument("dims" if "dims" in info.positions else "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return tuple(shape[dim] for dim in dims) if shape and _is_inexact(node) else ()
