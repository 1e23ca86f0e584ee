"""The fused attention kernels, without dropout, as the plain formula that XLA fuses by itself."""

from typing import Any

import jax.numpy as jnp

from jaxtorch_prim.backends.stablehlo.arrays import Array, opmath
from jaxtorch_prim.backends.stablehlo.rules.products import matmul
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, RuleContext, rule
from jaxtorch_prim.ir.operators import operator

_KERNELS = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]


def _for_each_head(x: Array, query: Array) -> Array:
    """Several query heads may share a key and a value."""
    return x if x.shape[-3] == query.shape[-3] else x.repeat(query.shape[-3] // x.shape[-3], -3)


def _weights(call: RuleContext, query: Array, key: Array) -> tuple[Array, Array, float]:
    """The attention weights, the logarithm of what normalised them, and the scale."""
    given = call.arguments
    if given["dropout_p"]:
        raise NoTranslation("it draws its dropout mask inside the kernel")
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = matmul(query, _for_each_head(key, query).mT) * scale
    bias = given.get("attn_mask", given.get("attn_bias"))
    if bias is not None:
        scores += bias.astype(scores.dtype)
    if given["is_causal"]:
        rows, columns = scores.shape[-2:]
        # CUDA's flash kernel alone lines the mask up with the last query.
        from_end = operator(call.op).name.removesuffix("_backward") == _KERNELS[1]
        seen = jnp.tri(rows, columns, columns - rows if from_end else 0, dtype=bool)
        scores = jnp.where(seen, scores, -jnp.inf)
    # A row that is masked out entirely attends to nothing.
    top = scores.max(-1, keepdims=True)
    top = jnp.where(top == -jnp.inf, 0, top)
    powers = jnp.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return powers / total, top + jnp.log(total), scale


@rule(" ".join(f"{name}.default" for name in _KERNELS), widens=False)
def _attention(
    call: RuleContext, query: Array, key: Array, value: Array, **_: Any
) -> tuple[Any, ...]:
    weights, logsumexp, _scale = _weights(call, query, key)
    result = matmul(weights.astype(value.dtype), _for_each_head(value, query))
    # The CUDA kernels pad theirs.
    return result, logsumexp if operator(call.op).name == _KERNELS[0] else None


@rule(" ".join(f"{name}_backward" for name in _KERNELS), widens=False, is_needed=True)
def _attention_backward(
    call: RuleContext, query: Array, key: Array, value: Array, **others: Any
) -> tuple[Array, ...]:
    def shared(gradient: Array) -> Array:
        return gradient.reshape(*key.shape[:-2], -1, *gradient.shape[-2:]).sum(-3)

    grad = others["grad_out" if "grad_out" in others else "grad_out_"]
    weights, _, scale = _weights(call, query, key)
    d_weights = matmul(grad, _for_each_head(value, query).mT).astype(opmath(grad.dtype))
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
    weights, d_scores = weights.astype(grad.dtype), d_scores.astype(grad.dtype)
    return (
        matmul(d_scores, _for_each_head(key, query)) * scale,
        shared(matmul(d_scores.mT, query) * scale),
        shared(matmul(weights.mT, grad)),
        d_scores,
    )
