"""Pairwise distances."""

import math

import jax.numpy as jnp
import numpy as np

from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.table import rule, transposed


def _norm(differences: Array, p: float) -> Array:
    sizes = jnp.abs(differences)
    if p == 0:
        return jnp.minimum(jnp.ceil(sizes), 1).sum(-1)
    if p == math.inf:
        return sizes.max(-1, initial=0)
    return jnp.sqrt(jnp.square(sizes).sum(-1)) if p == 2 else (sizes**p).sum(-1) ** (1 / p)


def _norm_backward(grad: Array, differences: Array, p: float, norm: Array) -> Array:
    sizes, norm = jnp.abs(differences), norm[..., None]
    slopes = sizes == norm if p == math.inf else (sizes / norm) ** (p - 1)
    return jnp.where((sizes == 0) | (p == 0), 0, jnp.sign(differences) * slopes * grad[..., None])


def _between(x1: Array, x2: Array) -> Array:
    return x1[..., :, None, :] - x2[..., None, :, :]


def _within(x: Array) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return x[first] - x[second]


@rule("_cdist_forward")
def _cdist(x1: Array, x2: Array, p: float, compute_mode: int | None) -> Array:
    return _norm(_between(x1, x2), p)


@rule("_cdist_backward")
def _cdist_backward(grad: Array, x1: Array, x2: Array, p: float, cdist: Array) -> Array:
    return _norm_backward(grad, _between(x1, x2), p, cdist).sum(-2)


@rule("_pdist_forward")
def _pdist(x: Array, p: float) -> Array:
    return _norm(_within(x), p)


@rule("_pdist_backward")
def _pdist_backward(grad: Array, x: Array, p: float, pdist: Array) -> Array:
    return transposed(_within, _norm_backward(grad, _within(x), p, pdist), x.shape)
