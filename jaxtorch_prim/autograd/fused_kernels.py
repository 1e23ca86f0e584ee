"""Derivatives for backward kernels that PyTorch cannot differentiate, such as fused attention's.

Torch's switch to unfused attention is process-wide, and other threads are running models too.
So a hook on the node replaces its gradients, in this graph only, by equal ones that autograd can
differentiate.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, decomposition
from jaxtorch_prim._compat.torch_tensors import saved_by
from jaxtorch_prim.errors import DerivativeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.guard.recurrent import CELLS
from jaxtorch_prim.ir.operators import operator

aten = torch.ops.aten

# From a node and its results' cotangents to its arguments' gradients.
Gradients = Callable[..., Sequence[Any]]


def lacks_second_derivative(node: Any) -> bool:
    return node.name().startswith("ScaledDotProduct") or node.name() in _GRADIENTS


def make_twice_differentiable(guard: OperatorGuard, node: Any) -> Any:
    """For a node that lacks a second derivative. Returns the handle of the hook that adds one."""
    gradients = _GRADIENTS.get(node.name(), _attention_gradients)
    if saved_by(node, "dropout_p"):
        raise DerivativeError(
            "Fused attention with dropout has neither forward mode nor second derivatives. Use "
            "f.eval(), or call it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )

    def replace(produced: Sequence[Any], received: Sequence[Any]) -> tuple[Any, ...] | None:
        if received[0] is None and (gradients is not _recurrent_gradients or _all_none(received)):
            return None
        needs_check = guard.backward.needs_check
        pairs = zip(produced, gradients(node, *received), strict=False)
        replaced = tuple(None if old is None else _reduced_like(new, old) for old, new in pairs)
        # This hook is known to be linear, and calls for no check.
        guard.backward.needs_check = needs_check
        return replaced

    return node.register_hook(replace)


def _decomposed_gradients(
    op: OpOverload, node: Any, cotangent: torch.Tensor, *_: Any
) -> Sequence[Any]:
    """For an operator that is differentiable in its first argument alone."""
    first, *rest = (saved_by(node, name) for name in operator(op).positions)
    result = decomposition(op)(first, *rest)
    result = result[0] if isinstance(result, tuple) else result
    return torch.autograd.grad(result, first, cotangent, create_graph=True, materialize_grads=True)


def _norm_gradients(node: Any, cotangent: torch.Tensor, *of_mean: Any) -> Sequence[torch.Tensor]:
    """Torch's formula masks a division by a norm of zero, whose own derivative is then NaN."""
    slope = node(torch.ones_like(cotangent), *(None for _ in of_mean))
    # Autograd saves a negative axis as an unsigned number.
    dims = [dim - 2**64 * (dim >= 2**63) for dim in saved_by(node, "dim") or range(slope.ndim)]
    reduced = {dim % max(slope.ndim, 1) for dim in dims}
    gradient = slope * cotangent.reshape(
        [1 if i in reduced else n for i, n in enumerate(slope.shape)]
    )
    return [gradient + node(None, *of_mean) if of_mean and of_mean[0] is not None else gradient]


def _distance_gradients(node: Any, cotangent: torch.Tensor) -> Sequence[torch.Tensor]:
    differences = saved_by(node, "x1").unsqueeze(-2) - saved_by(node, "x2").unsqueeze(-3)
    distances = torch.linalg.vector_norm(differences, saved_by(node, "p"), dim=-1)
    (each,) = torch.autograd.grad(
        distances, differences, cotangent, create_graph=True, materialize_grads=True
    )
    return each.sum(-2), -each.sum(-3)


def _attention_gradients(node: Any, cotangent: torch.Tensor, *_: Any) -> list[torch.Tensor]:
    """For the query, key, value and bias, which only some kernels differentiate."""
    precise = torch.promote_types(cotangent.dtype, torch.float32)
    query, key, value = (saved_by(node, name).to(precise) for name in ("query", "key", "value"))
    cotangent = cotangent.to(precise)
    groups = query.shape[-3] // key.shape[-3]
    if groups > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scale = saved_by(node, "scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scaled = query * scale
    scores = scaled @ key.mT
    bias = saved_by(node, "attn_mask", saved_by(node, "attn_bias"))
    if bias is not None:
        scores = scores + bias
    if saved_by(node, "is_causal"):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if bias is None:
        weights = scores.softmax(-1)
    else:
        # A row that is masked out entirely attends to nothing.
        empty = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    d_weights = cotangent @ value.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    shared = [d_scores.mT @ scaled, weights.mT @ cotangent]
    if groups > 1:
        shared = [gradient.unflatten(-3, (-1, groups)).sum(-3) for gradient in shared]
    return [d_scores @ key * scale, *shared, d_scores]


def _recurrent_gradients(node: Any, *cotangents: torch.Tensor | None) -> list[torch.Tensor | None]:
    """For cuDNN's layers, from PyTorch's definition of them cell by cell."""
    x, weights, *states = (saved_by(node, name) for name in ("input", "weight", "hx", "cx"))
    # Views, since one tensor may be given twice.
    given = [t if t is None else t.view_as(t) for t in (x, *weights, *states)]
    x, *weights, h, c = given
    layer, sizes = getattr(aten, CELLS[saved_by(node, "mode")]), saved_by(node, "batch_sizes")
    has_biases = saved_by(node, "weight_stride0") >= 4
    network = h if c is None else [h, c], weights, has_biases, saved_by(node, "num_layers")
    settings = 0.0, False, saved_by(node, "bidirectional")
    if sizes:
        results = decomposition(layer.data)(x, list(sizes), *network, *settings)
    else:
        results = decomposition(layer.input)(x, *network, *settings, saved_by(node, "batch_first"))
    pairs = [(y, v) for y, v in zip(results, cotangents, strict=False) if v is not None]
    leaves = [t for t in given if t is not None and t.requires_grad]
    # Torch 2.11's definition of an LSTM leaves an extra axis of size 1 in the final states.
    outputs = [result.reshape(cotangent.shape) for result, cotangent in pairs]
    vectors = [cotangent for _, cotangent in pairs]
    found = iter(
        torch.autograd.grad(outputs, leaves, vectors, create_graph=True, materialize_grads=True)
    )
    return [next(found) if t is not None and t.requires_grad else None for t in given]


def _all_none(items: Sequence[Any]) -> bool:
    return all(item is None for item in items)


def _reduced_like(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return gradient.sum_to_size(like.shape).to(like.dtype)


_GRADIENTS: dict[str, Gradients] = {
    **dict.fromkeys(
        ("StdBackward0", "StdMeanBackward0", "LinalgVectorNormBackward0"), _norm_gradients
    ),
    "CudnnRnnBackward0": _recurrent_gradients,
    "CdistBackward0": _distance_gradients,
    "HardsigmoidBackward0": functools.partial(_decomposed_gradients, aten.hardsigmoid.default),
    "MultiMarginLossBackward0": functools.partial(
        _decomposed_gradients, aten.multi_margin_loss.default
    ),
    "MultilabelMarginLossBackward0": functools.partial(
        _decomposed_gradients, aten.multilabel_margin_loss_forward.default
    ),
}
