"""Which operators can compute into memory that they are given."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Function
from jaxtorch_prim.ir.operators import operator

aten = torch.ops.aten


def into(node: Node, memory: Value) -> Node | None:
    """The node computing into `memory`, which has its result's layout. None if it cannot."""
    if not isinstance(node.op, OpOverload) or not isinstance(node.result, Value) or node.writes:
        return None
    op, args = node.op, node.args
    if op is aten.relu.default:
        op, args = aten.clamp_min.default, (*args, 0)  # Which is how torch defines it.
    elif op in table.COPIES:
        return Node(aten.copy_.default, (memory, args[0]), {}, node.result)
    elif op is aten.embedding_dense_backward.default and _adds_in_order(node):
        return Node(
            Function(_embedding_gradient), (memory, args[0], args[1], args[3]), {}, node.result
        )
    if (variant := _out_variant(op)) is None:
        return None
    return Node(variant[0], args, node.kwargs | {variant[1]: memory}, node.result)


@functools.cache
def _out_variant(op: OpOverload) -> tuple[Callable[..., Any], str] | None:
    info = operator(op)
    if torch.Tag.pointwise in op.tags or op in table.HAS_REAL_OUT:
        for keyword in ("out", "grad_input"):
            variant = info.overload_of(info.name, **{keyword: "Tensor"})
            # A generated variant only copies the plain one's result.
            if variant is not None and torch.Tag.generated not in variant.tags:
                return variant, keyword
    return None


def _adds_in_order(node: Node) -> bool:
    """Whether `index_add_` gives the embedding kernel's bits. On CUDA it adds in any order."""
    gradient, scales_by_frequency = node.args[0], node.args[4]
    is_plain = gradient.dtype in (torch.float32, torch.float64) and not scales_by_frequency
    return is_plain and gradient.device.type == "cpu" and 0 not in gradient.shape


def _embedding_gradient(
    out: torch.Tensor, gradient: torch.Tensor, indices: torch.Tensor, padding: int
) -> torch.Tensor:
    out.zero_().index_add_(0, indices.reshape(-1), gradient.reshape(-1, out.shape[1]))
    if padding >= 0:
        out[padding] = 0
    return out
