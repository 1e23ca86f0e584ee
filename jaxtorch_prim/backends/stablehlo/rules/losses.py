"""What PyTorch's definitions of its losses leave out: a check, and some backward kernels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxtorch_prim._compat.torch_operators import decomposition
from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.rules.indexing import in_range
from jaxtorch_prim.backends.stablehlo.table import RuleContext, pulled_back, rule

_MEAN = 1


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    call: RuleContext, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    for name, values in (("input", x), ("target", target)):
        holds = (values >= 0) & (values <= 1)
        call.require(holds, f"The {name} of binary_cross_entropy is not between 0 and 1.")
    return call.torch(decomposition(call.op), x, target, weight, reduction)


def _hinge(x: Array) -> Array:
    return jnp.where(x > 0, x, 0)


def _backward(row_losses: Callable[[Array], Array], grad: Array, x: Array, reduction: int) -> Array:
    rows = jnp.atleast_2d(x)
    grad = jnp.broadcast_to(grad / len(rows) if reduction == _MEAN else grad, len(rows))
    return pulled_back(row_losses, grad, rows)[0]


@rule("multi_margin_loss_backward")
def _multi_margin(
    call: RuleContext,
    grad_output: Array,
    x: Array,
    target: Array,
    p: Any,
    margin: Any,
    weight: Array | None,
    reduction: int,
) -> Array:
    def losses(rows: Array) -> Array:
        terms = _hinge(margin - jnp.take_along_axis(rows, classes, 1) + rows) ** int(p)
        terms = terms if weight is None else terms * weight.reshape(-1)[classes]
        return jnp.where(jnp.arange(count) == classes, 0, terms).mean(1)

    count = jnp.atleast_2d(x).shape[1]
    classes = in_range(call, target.reshape(-1, 1), count)
    return _backward(losses, grad_output, x, reduction)


@rule("multilabel_margin_loss_backward")
def _multilabel_margin(
    grad_output: Array, x: Array, target: Array, reduction: int, is_target: Array
) -> Array:
    def losses(rows: Array) -> Array:
        terms = _hinge(1 - jnp.take_along_axis(rows, classes, 1)[:, :, None] + rows[:, None])
        return jnp.where(counted, terms, 0).sum(1).mean(1)

    classes = jnp.atleast_2d(target)
    # A row's targets end at its first negative one.
    listed = jnp.cumsum(classes < 0, 1) == 0
    counted = listed[:, :, None] & (jnp.atleast_2d(is_target) == 0)[:, None]
    classes = jnp.where(listed, classes, 0)
    return _backward(losses, grad_output, x, reduction)
