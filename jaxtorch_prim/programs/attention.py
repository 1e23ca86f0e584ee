"""Second derivatives for fused attention, whose backward kernels have none.

Torch's switch to its unfused kernel is process-wide, and other threads are running models too.
So the fused node's gradients are replaced, in this graph only, by equal ones that autograd can
differentiate.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_internals import saved_by
from jaxtorch_prim.programs.errors import Refusal


def make_twice_differentiable(node: Any) -> Any:
    """Returns the handle of the hook that does it, or None for any other kind of node."""
    if not node.name().startswith("ScaledDotProduct"):
        return None
    if saved_by(node, "dropout_p"):
        raise Refusal(
            "Fused attention with dropout has neither forward mode nor second derivatives. Use "
            "f.eval(), or call it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )

    def replace(produced: Sequence[Any], received: Sequence[Any]) -> tuple[Any, ...] | None:
        if received[0] is None:
            return None
        # One gradient for each of query, key, value and, on some kernels, the bias.
        unfused = _attention_gradients(node, received[0])
        pairs = zip(produced, unfused, strict=False)
        return tuple(None if old is None else _reduced_like(new, old) for old, new in pairs)

    return node.register_hook(replace)


def _attention_gradients(node: Any, cotangent: torch.Tensor) -> list[torch.Tensor]:
    precise = torch.promote_types(cotangent.dtype, torch.float32)
    query, key, value = (saved_by(node, name).to(precise) for name in ("query", "key", "value"))
    cotangent = cotangent.to(precise)
    groups = query.shape[-3] // key.shape[-3]
    if groups > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    scale = saved_by(node, "scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    bias = saved_by(node, "attn_mask", saved_by(node, "attn_bias"))
    if bias is not None:
        scores = scores + bias
    if saved_by(node, "is_causal"):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    # A row that is masked out entirely attends to nothing.
    empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    d_weights = cotangent @ value.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    shared = [d_scores.mT @ query * scale, weights.mT @ cotangent]
    if groups > 1:
        shared = [gradient.unflatten(-3, (-1, groups)).sum(-3) for gradient in shared]
    return [d_scores @ key * scale, *shared, d_scores]


def _reduced_like(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return gradient.sum_to_size(like.shape).to(like.dtype)
