"""Which operators can compute into memory that they are given."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import TO_COPY, OpOverload
from jaxtorch_prim.programs.graphs.graph import Node, Value
from jaxtorch_prim.programs.operators import operator

aten = torch.ops.aten

# One pass that reads each element before it writes it, so `out` may be an operand too.
_ONE_PASS = {
    *("add", "sub", "mul", "div", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "log"),
    *("sin", "cos", "erf", "tanh", "sigmoid", "relu", "gelu", "silu", "leaky_relu"),
    *(f"{name}_backward" for name in ("tanh", "sigmoid", "threshold", "gelu", "silu")),
}
# Their `out` variants write in place, and their fake results have the real ones' shapes.
_WHOLE_ARRAY = {"mm", "addmm", "bmm", "baddbmm", "cat", "sum", "_softmax", "_log_softmax"}
# They always return memory of their own.
_FRESH = {"clone", "convolution", "native_batch_norm", "native_layer_norm", "native_group_norm"}


def into(node: Node, memory: Value) -> Node | None:
    """The node computing into `memory`, which has its result's layout. None if it cannot."""
    if not isinstance(node.op, OpOverload) or not isinstance(node.result, Value) or node.writes:
        return None
    op, args = node.op, node.args
    if op is aten.relu.default:
        op, args = aten.clamp_min.default, (*args, 0)  # Which is how torch defines it.
    elif op in (aten.clone.default, TO_COPY):
        return Node(aten.copy_.default, (memory, args[0]), {}, node.result)
    elif op is aten.embedding_dense_backward.default and _adds_in_order(node):
        return Node(_embedding_gradient, (memory, args[0], args[1], args[3]), {}, node.result)
    if (variant := _out_variant(op)) is None:
        return None
    return Node(variant[0], args, node.kwargs | {variant[1]: memory}, node.result)


def may_overwrite_an_operand(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and node.name in _ONE_PASS


def returns_own_memory(node: Node) -> bool:
    """Some kernels hand an operand back, although their schemas and fakes say otherwise."""
    is_fresh = node.name.removesuffix("_backward") in _FRESH
    return isinstance(node.op, OpOverload) and (is_fresh or node.name in _ONE_PASS | _WHOLE_ARRAY)


@functools.cache
def _out_variant(op: OpOverload) -> tuple[Callable[..., Any], str] | None:
    info = operator(op)
    if torch.Tag.pointwise in op.tags or info.name in _ONE_PASS | _WHOLE_ARRAY:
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
