"""Matrix products, at the precision that torch's settings ask for."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, opmath
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rules

# In elements. At four times this, the copy costs more than it saves.
_SMALL_MATRIX = 64 * 64


def _precision(setting: str) -> lax.Precision:
    """On a GPU, HIGH is TF32. The CPU computes in float32 whatever is asked for."""
    return lax.Precision.HIGH if setting == "tf32" else lax.Precision.HIGHEST


def matmul_precision() -> lax.Precision:
    return _precision(torch.backends.cuda.matmul.fp32_precision)


def convolution_precision() -> lax.Precision:
    return _precision(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]


def matmul(a: Array, b: Array) -> Array:
    """Products of 16-bit floats add up in float32."""
    return jnp.matmul(a, b, precision=matmul_precision(), preferred_element_type=opmath(a.dtype))


def _matrix_product(call: RuleContext, a: Array, b: Array) -> Array:
    """XLA would fold the transposition of a layer's weight into the product.

    Its CPU kernel for that is so much slower that transposing a small matrix first pays, by 15%,
    and by 30% where a loop does it only once.
    """
    if call.platforms == ("cpu",) and isinstance(b.size, int) and b.size <= _SMALL_MATRIX:
        b = lax.optimization_barrier(b)
    return matmul(a, b)


def _added(product: Array, x: Array, beta: Any, alpha: Any) -> Array:
    product = product if alpha == 1 else product * convert(alpha, product.dtype)
    # With beta at 0, torch ignores even NaN in `x`.
    if beta == 0:
        return product
    x = convert(x, product.dtype)
    return product + (x if beta == 1 else x * convert(beta, product.dtype))


def _trilinear(sumdim: Sequence[int], unroll_dim: int, **parts: Any) -> Array:
    rank = parts["i1"].ndim + len(parts["expand1"])
    operands: list[Any] = []
    for n in (1, 2, 3):
        missing = {axis % rank for axis in parts[f"expand{n}"]}
        operands += [parts[f"i{n}"], [axis for axis in range(rank) if axis not in missing]]
    present = {axis for subscripts in operands[1::2] for axis in subscripts}
    kept = sorted(present - {axis % rank for axis in sumdim})
    return jnp.einsum(*operands, kept, precision=matmul_precision())


_RAGGED_SUM = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])


def _grouped(x: Array, mat2: Array, offs: Array | None, out_dtype: Any = None) -> Array:
    """`offs` are the groups' ends along a matrix's rows or columns, or along the shared axis."""
    if offs is None:
        return matmul(x, mat2)
    if x.ndim == 3:
        return _grouped(mat2.T, x.mT, offs).T
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    options = matmul_precision(), opmath(x.dtype)
    if mat2.ndim == 3:
        return lax.ragged_dot(x, mat2, sizes, *options)
    return lax.ragged_dot_general(x, mat2, sizes, _RAGGED_SUM, *options)


rules(
    {
        "mm": lambda call, x, mat2, out_dtype=None: _matrix_product(call, x, mat2),
        "bmm": lambda x, mat2, out_dtype=None: matmul(x, mat2),
        "mv": lambda x, vec: matmul(x, vec),
        "dot": lambda x, tensor: matmul(x, tensor),
        "vdot": lambda x, other: matmul(x.conj(), other),
        "addmm": lambda call, x, mat1, mat2, beta, alpha: _added(
            _matrix_product(call, mat1, mat2), x, beta, alpha
        ),
        "addmv": lambda x, mat, vec, beta, alpha: _added(matmul(mat, vec), x, beta, alpha),
        "baddbmm": lambda x, batch1, batch2, beta, alpha: _added(
            matmul(batch1, batch2), x, beta, alpha
        ),
        "addbmm": lambda x, batch1, batch2, beta, alpha: _added(
            matmul(batch1, batch2).sum(0), x, beta, alpha
        ),
        "_int_mm": lambda x, mat2: jnp.matmul(x, mat2, preferred_element_type=jnp.int32),
        "_grouped_mm": _grouped,
        "_trilinear": _trilinear,
    },
    widens=False,
)
