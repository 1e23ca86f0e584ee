"""Helpers that treat a node as a pure function, from its operands to its targets."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, decomposition, schema
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Rows, targets, written_positions
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import map_leaves, with_leaves


def _at_values(values: Any, results: Any) -> list[Any]:
    """The items of `results` at the places where `values` holds a Value."""
    if isinstance(values, Value):
        return [results]
    if not isinstance(values, (list, tuple)):
        return []
    padded = [*results, *[None] * (len(values) - len(results))]
    return [item for pair in zip(values, padded, strict=False) for item in _at_values(*pair)]


def matched(node: Node, result: Any) -> list[Any]:
    """The targets, out of a result that has what was written aside as its last items."""
    aside = len(targets(node)) - len(node.results)
    if not aside:
        return _at_values(node.result, result)
    returned = result[0] if isinstance(node.result, Value) else result[:-aside]
    return [*_at_values(node.result, returned), *result[-aside:]]


def signature(node: Node) -> Hashable:
    """Equal for nodes that have the same translation."""
    parts = map_leaves(lambda v: (v.shape, v.dtype), (node.args, node.kwargs, node.result), Value)
    return (
        node.op,
        repr(parts),
        tuple(written_positions(node)),
        len(targets(node)),
        starts_contiguous(node),
    )


def starts_contiguous(node: Node) -> bool:
    """Whether its first operand is. One with symbolic sizes counts as contiguous."""
    first = next(iter(node.operands), None)
    if first is None or any(type(size) is not int for size in (*first.shape, *first.strides)):
        return True
    return torch.empty_strided(first.shape, first.strides, device="meta").is_contiguous()


def one_row(node: Node, rows: Rows) -> Node:
    def row(value: Value) -> Value:
        return dataclasses.replace(value, shape=value.shape[1:], strides=value.strides[1:])

    pairs = zip(node.operands, rows.strides, strict=True)
    operands = [v if s is None else dataclasses.replace(row(v), strides=s) for v, s in pairs]
    args, kwargs = with_leaves((node.args, node.kwargs), operands, Value)
    return Node(
        rows.op, args, kwargs, map_leaves(row, node.result, Value), node.writes, node.location
    )


def definition(node: Node, op: OpOverload) -> Callable[..., Any] | None:
    """Torch code that computes the node's targets from its arguments, and writes to none."""
    info = operator(op)
    if not node.writes and info.name.startswith("_foreach_"):
        return functools.partial(_for_each, info.name.removeprefix("_foreach_"))
    if not node.writes:
        return decomposition(op) or _view_of_copy(op)
    outs = [argument.name for argument in schema(op).arguments if argument.is_out]
    if not outs:
        return info.overload_of(info.name.removesuffix("_")) if info.name.endswith("_") else None
    packet = op.overloadpacket

    def without_out(*args: Any, **kwargs: Any) -> Any:
        inputs = {name: item for name, item in kwargs.items() if name not in outs}
        # A reduction or a factory works in the dtype of `out`.
        if "dtype" in info.positions and inputs.get("dtype") is None:
            inputs["dtype"] = kwargs[outs[0]].dtype
        return packet(*args, **inputs)

    return without_out


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = max(len(item) for item in args if isinstance(item, list))
    rows = ([item[i] if isinstance(item, list) else item for item in args] for i in range(count))
    return [getattr(torch, name)(*row, **kwargs) for row in rows]


def _view_of_copy(op: OpOverload) -> Callable[..., Any] | None:
    """A view operator is a node of its own where it is mapped over rows, or has a `_copy` twin."""
    info = operator(op)
    view = info.overload_of(info.name.removesuffix("_copy"))
    return view if view is not None and view.is_view and "as_strided" not in info.name else None
