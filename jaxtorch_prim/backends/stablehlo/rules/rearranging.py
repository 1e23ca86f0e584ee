"""Operators that copy elements to new places."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim.backends.stablehlo import strides
from jaxtorch_prim.backends.stablehlo.arrays import Array, axes, convert, first_position
from jaxtorch_prim.backends.stablehlo.symbolic import views
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rule, rules, transposed
from jaxtorch_prim.ir.graph import Value


def _cat(call: RuleContext, tensors: Sequence[Array], dim: int) -> Array:
    return jnp.concatenate([convert(x, call.out.dtype) for x in tensors if x.size], dim)


def _widths(padding: Sequence[int], ndim: int) -> list[tuple[int, int]]:
    """Torch lists the last axis first."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


def _constant_pad(x: Array, pad: Sequence[int], value: Any) -> Array:
    return lax.pad(x, convert(value, x.dtype), [(*pair, 0) for pair in _widths(pad, x.ndim)])


def _pad(mode: str, x: Array, padding: Sequence[int]) -> Array:
    widths = _widths(padding, x.ndim)
    grown = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in widths], mode)
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in widths]
    return lax.pad(grown, convert(0, x.dtype), cuts)


def _pad_backward(mode: str, grad_output: Array, x: Array, padding: Sequence[int]) -> Array:
    return transposed(lambda x: _pad(mode, x, padding), grad_output, x.shape)


def _slice_backward(
    grad_output: Array, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Array:
    size, count = input_sizes[dim], grad_output.shape[dim]
    if count == 0:
        return convert(0, grad_output.dtype)
    first, widths = first_position(start, size), [(0, 0, 0)] * grad_output.ndim
    widths[dim] = (first, size - 1 - first - (count - 1) * step, step - 1)
    return lax.pad(grad_output, convert(0, grad_output.dtype), widths)


def _select_backward(grad_output: Array, input_sizes: Sequence[int], dim: int, index: int) -> Array:
    return _slice_backward(jnp.expand_dims(grad_output, dim), input_sizes, dim, index, 0, 1)


def _through_view(view: str) -> Callable[..., Array]:
    """Returns the rule of an operator that gives a copy in which one view holds `src`."""

    def scatter(x: Array, src: Array, **where: Any) -> Array:
        if any(map(jax.export.is_symbolic_dim, (*x.shape, *where.values()))):
            return views.scattered(view, x, where, convert(src, x.dtype))
        part = getattr(torch.ops.aten, view)(torch.empty(x.shape, device="meta"), *where.values())
        layout = tuple(part.shape), part.stride(), part.storage_offset()
        values = jnp.broadcast_to(convert(src, x.dtype), part.shape)
        window = Value(*layout, part.dtype, part.device, None)
        return strides.write(x, window, values).reshape(x.shape) if values.size else x

    return scatter


for _view in ("diagonal", "select", "slice"):
    rule(f"{_view}_scatter", widens=False)(_through_view(_view))

for _kind, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _rank in (1, 2, 3):
        rule(f"{_kind}_pad{_rank}d", widens=False)(functools.partial(_pad, _mode))
        rule(f"{_kind}_pad{_rank}d_backward")(functools.partial(_pad_backward, _mode))

rules(
    {
        "cat": _cat,
        "constant_pad_nd": _constant_pad,
        "slice_backward": _slice_backward,
        "select_backward": _select_backward,
        "flip": lambda x, dims: jnp.flip(x, axes(x, dims)) if dims else x,
        "repeat": lambda x, repeats: jnp.tile(x, repeats),
        "tril": lambda x, diagonal: jnp.tril(x, diagonal),
        "triu": lambda x, diagonal: jnp.triu(x, diagonal),
    },
    widens=False,
)
