"""Which operators can compute into memory that they are given."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import has_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload, bindings, uses_cudnn
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Function
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.spec import Spec

aten = torch.ops.aten

Memory = Sequence[torch.Tensor | None]


def into(node: Node, memory: Mapping[Value, Value]) -> Node | None:
    """The node computing these results into memory that has their layouts. None if it cannot."""
    op, args = node.op, node.args
    results = node.result if isinstance(node.result, (tuple, list)) else [node.result]
    if not set(memory) <= {result for result in results if isinstance(result, Value)}:
        return None
    out = [memory.get(result) if isinstance(result, Value) else None for result in results]

    def calling(function: Callable[..., Any], *given: Any, **kwargs: Any) -> Node:
        return Node(Function(function, op), given, kwargs, node.result, node.writes, node.location)

    if isinstance(op, Draw) and (draw := op.on_device(*args, **node.kwargs)):
        return calling(draw, *args, **node.kwargs, memory=out)
    is_whole = None not in results and not node.kwargs and not node.has_wider_statistics
    if op in table.OUT_IN_SAME_FORMAT and is_whole and _has_one_format(node):
        return calling(_SameFormat(node), out, *args)
    if op is aten.convolution.default and _may_use_cudnn(node):
        return calling(_convolution, out[0], *args)
    if not isinstance(op, OpOverload) or not isinstance(node.result, Value) or node.writes:
        return None
    if out[0] is next(iter(args), None) and (in_place := _in_place_variant(op)):
        return Node(in_place, args, node.kwargs, node.result, location=node.location)
    if op is aten.relu.default:
        op, args = aten.clamp_min.default, (*args, 0)  # Which is how torch defines it.
    elif op in table.COPIES:
        return Node(aten.copy_.default, (out[0], args[0]), {}, node.result)
    elif op is aten.embedding_dense_backward.default and _adds_in_order(node):
        return calling(_embedding_gradient, out[0], args[0], args[1], args[3])
    if (variant := _out_variant(op)) is None:
        return None
    kwargs = node.kwargs | {variant[1]: out[0]}
    return Node(variant[0], args, kwargs, node.result, location=node.location)


def moved(buffer: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Copies a result into the memory that was meant for it."""
    if (result.shape, result.dtype) != (buffer.shape, buffer.dtype):
        raise UnsupportedCodeError(
            f"An operator returned {Spec.of(result)}, but tracing it gave {Spec.of(buffer)}. Pass "
            "out_shapes= and backend='eager' to make_primitive, and keep torch's default dtype "
            "fixed."
        )
    return buffer.copy_(result)


@functools.cache
def _in_place_variant(op: OpOverload) -> OpOverload | None:
    """It runs the `out` variant's kernel, and is quicker to call from Python."""
    return operator(op).overload_of(f"{operator(op).name}_") if op in table.ONE_PASS else None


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


def _format(value: Value) -> str | None:
    """Names its strides, if they are just those of one of torch's memory formats."""
    rank = len(value.shape)
    orders = {"contiguous": range(rank), "channels last": (0, *range(2, rank), 1)[:rank]}
    for name, order in orders.items() if rank > 1 and value.span else ():
        if (permuted := value.permuted(order)).strides == permuted.row_major().strides:
            return name
    return None


def _has_one_format(node: Node) -> bool:
    formats = {_format(value) for value in (node.args[0], *node.results) if len(value.shape) > 1}
    return len(formats) == 1 and None not in formats


class _SameFormat:
    """Calls an `out` kernel that takes its results to have its first operand's memory format."""

    def __init__(self, node: Node) -> None:
        self._op, self._strides = node.op, node.args[0].strides
        # Through `torch.ops` or a dispatch mode, cuDNN's would return a reserve that it has freed.
        self._binding = next(iter(bindings(node.name)), None)
        self._is_single = isinstance(node.result, Value)
        self._results = node.results

    def __call__(self, memory: Memory, x: torch.Tensor, *args: Any) -> Any:
        if self._binding and x.stride() == self._strides and not has_dispatch_modes():
            given = [
                x.new_empty_strided(like.shape, like.strides, dtype=like.dtype) if t is None else t
                for t, like in zip(memory, self._results, strict=True)
            ]
            results = self._binding(x, *args, out=given[0] if self._is_single else tuple(given))
        else:
            results = self._op(x, *args)
        # A kernel may also return a tensor of its own, as cuDNN's does for its reserve.
        placed = [
            result if buffer is None or buffer is result else moved(buffer, result)
            for buffer, result in zip(
                memory, [results] if self._is_single else results, strict=True
            )
        ]
        return placed[0] if self._is_single else placed


def _may_use_cudnn(node: Node) -> bool:
    is_transposed = node.args[6]
    return node.result.device.type == "cuda" and not is_transposed and bool(_format(node.result))


def _convolution(out: torch.Tensor, *args: Any) -> torch.Tensor:
    """Takes the steps that `convolution` does, which has no real `out` of its own."""
    if not uses_cudnn(*args):
        return moved(out, aten.convolution.default(*args))
    x, weight, bias, *_, groups = args
    sizes = [[*given] * (x.ndim - 2) if len(given) == 1 else given for given in args[3:6]]
    (stride, padding, dilation), target = sizes, out
    if x.ndim == 3:
        x, weight, target = (tensor.unsqueeze(2) for tensor in (x, weight, out))
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    cudnn: Any = torch.backends.cudnn
    is_exact = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    settings = cudnn.benchmark, is_exact, cudnn.conv.fp32_precision == "tf32"
    torch.cudnn_convolution(x, weight, padding, stride, dilation, groups, *settings, out=target)
    return out if bias is None else out.add_(bias.view(-1, *[1] * (out.ndim - 2)))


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
