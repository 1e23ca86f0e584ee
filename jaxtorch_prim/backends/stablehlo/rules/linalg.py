"""Factorisations and solvers whose answer is unique, or fixed by LAPACK's conventions.

Singular vectors and eigenvectors are not, so those stay with libtorch and keep PyTorch's signs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.lax import linalg

from jaxtorch_prim.backends.stablehlo.arrays import Array, is_complex
from jaxtorch_prim.backends.stablehlo.rules.indexing import in_range
from jaxtorch_prim.backends.stablehlo.rules.products import matmul
from jaxtorch_prim.backends.stablehlo.table import NoTranslation, RuleContext, rule, rules


def _adjoint(x: Array) -> Array:
    return x.mT.conj()


def _diagonal(x: Array) -> Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1)


def _identity(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(like.shape[-1], dtype=like.dtype), like.shape)


def _batched_alike(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


def _first(flags: Array) -> Array:
    """LAPACK's `info`: the place of the first fault counting from 1, or 0 if there is none."""
    return jnp.where(flags.any(-1), flags.argmax(-1) + 1, 0)


@rule("_linalg_check_errors")
def _check(call: RuleContext, info: Array, api_name: str, is_matrix: bool = True) -> None:
    call.require(info == 0, f"{api_name}: a matrix is singular, or is not positive-definite.")


def _checked(call: RuleContext, info: Array) -> Array:
    if call.arguments["check_errors"]:
        _check(call, info, str(call.op))
    return info


@rule("linalg_solve_triangular")
def _solve_triangular(
    x: Array, B: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    options = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return linalg.triangular_solve(*_batched_alike(x, B), **options)


@rule("triangular_solve")
def _triangular_solve(
    x: Array, A: Array, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Array, Array]:
    matrix = A.mT if transpose else A
    return _solve_triangular(matrix, x, upper != transpose, unitriangular=unitriangular), A


def _hermitian(x: Array, upper: bool) -> Array:
    """The matrix of which torch reads only this triangle."""
    lower = jnp.tril(_adjoint(x) if upper else x, -1)
    return lower + _adjoint(lower) + _identity(x) * _diagonal(x).real[..., None]


def _failing_minor(matrix: Array) -> Array:
    """The order of the first leading minor that is not positive-definite, by bisection."""
    size = matrix.shape[-1]

    def halve(_: Any, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        inside = jnp.arange(size) < middle[..., None]
        minor = jnp.where(inside[..., None] & inside[..., None, :], matrix, _identity(matrix))
        fails = jnp.isnan(linalg.cholesky(minor)).any((-2, -1))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    bounds = (jnp.full(matrix.shape[:-2], order, jnp.int32) for order in (0, size))
    return lax.fori_loop(0, size.bit_length(), halve, tuple(bounds))[1]


@rule("linalg_cholesky_ex")
def _cholesky(call: RuleContext, x: Array, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    matrix = _hermitian(x, upper)
    factor = linalg.cholesky(matrix, symmetrize_input=False)
    fails = jnp.isnan(factor).any((-2, -1))
    order = lax.cond(fails.any(), _failing_minor, lambda _: fails.astype(jnp.int32), matrix)
    return _adjoint(factor) if upper else factor, _checked(call, jnp.where(fails, order, 0))


@rule("cholesky")
def _cholesky_or_fail(call: RuleContext, x: Array, upper: bool) -> Array:
    factor = linalg.cholesky(_hermitian(x, upper), symmetrize_input=False)
    _check(call, jnp.isnan(factor), "cholesky")
    return _adjoint(factor) if upper else factor


@rule("cholesky_solve")
def _cholesky_solve(x: Array, input2: Array, upper: bool) -> Array:
    lower = _adjoint(input2) if upper else input2
    return _solve_triangular(_adjoint(lower), _solve_triangular(lower, x, False), True)


@rule("cholesky_inverse")
def _cholesky_inverse(call: RuleContext, x: Array, upper: bool) -> Array:
    _check(call, _diagonal(x) == 0, "cholesky_inverse")
    return _cholesky_solve(_identity(x), x, upper)


def _lu(A: Array) -> tuple[Array, Array, Array]:
    """The packed factors, the pivots counting from 1, and `info`."""
    packed, pivots, _ = linalg.lu(A)
    return packed, pivots + 1, _first(_diagonal(packed) == 0)


@functools.cache
def _factors_transposes(op: Any) -> bool:
    """Some kernels factor a contiguous matrix's transpose, and their derivatives count on it."""
    matrix = torch.tensor([[4.0, 2.0], [1.0, 3.0]], device="cpu")
    results = op(*[matrix] * (2 if "solve" in str(op) else 1))
    return bool(next(x for x in results[1:] if x.dim() == 2)[0, 1] == 1)


def _transposes(call: RuleContext, A: Array) -> bool:
    return call.is_contiguous and not is_complex(A) and _factors_transposes(call.op)


def _permutation(call: RuleContext, pivots: Array, like: Array) -> Array:
    """The rows of the factored matrix, in the order that the factors have them."""
    size = like.shape[-2]
    return linalg.lu_pivots_to_permutation(in_range(call, pivots - 1, size), size)


@rule("lu_unpack")
def _lu_unpack(
    call: RuleContext,
    LU_data: Array,
    LU_pivots: Array,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
) -> tuple[Array | None, ...]:
    rows, columns = LU_data.shape[-2:]
    rank, order = min(rows, columns), None
    if unpack_pivots:
        order = jnp.arange(rows)[:, None] == _permutation(call, LU_pivots, LU_data)[..., None, :]
    lower = jnp.tril(LU_data[..., :rank], -1) + jnp.eye(rows, rank, dtype=LU_data.dtype)
    return order, lower, jnp.triu(LU_data[..., :rank, :])


@rule("linalg_lu_solve")
def _lu_solve(
    call: RuleContext, LU: Array, pivots: Array, B: Array, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return _adjoint(_lu_solve(call, LU, pivots, _adjoint(B), adjoint=not adjoint))
    LU, order, B = _batched_alike(LU, _permutation(call, pivots, LU)[..., None], B)
    if adjoint:
        B = _solve_triangular(_adjoint(LU), B, False)
        B = _solve_triangular(_adjoint(LU), B, True, unitriangular=True)
        return jnp.take_along_axis(B, jnp.argsort(order, -2), -2)
    B = _solve_triangular(LU, jnp.take_along_axis(B, order, -2), False, unitriangular=True)
    return _solve_triangular(LU, B, True)


@rule("_linalg_solve_ex")
def _solve(
    call: RuleContext, A: Array, B: Array, left: bool, check_errors: bool
) -> tuple[Array, ...]:
    turned = _transposes(call, A)
    packed, pivots, info = _lu(A.mT if turned else A)
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    result = _lu_solve(call, packed, pivots, B[..., None] if is_vector else B, left, turned)
    return result, packed, pivots, _checked(call, info)


@rule("linalg_inv_ex")
def _inverse(call: RuleContext, A: Array, check_errors: bool) -> tuple[Array, Array]:
    packed, pivots, info = _lu(A)
    return _lu_solve(call, packed, pivots, _identity(A)), _checked(call, info)


@rule("linalg_lu_factor_ex")
def _lu_factor(call: RuleContext, A: Array, check_errors: bool) -> tuple[Array, ...]:
    packed, pivots, info = _lu(A)
    return packed, pivots, _checked(call, info)


def _parity(pivots: Array) -> Array:
    swaps = (pivots != jnp.arange(1, pivots.shape[-1] + 1)).sum(-1)
    return (1 - 2 * (swaps % 2)).astype(jnp.int8)


@rule("_linalg_det")
def _det(call: RuleContext, A: Array) -> tuple[Array, ...]:
    packed, pivots, _ = _lu(A.mT if _transposes(call, A) else A)
    return _diagonal(packed).prod(-1) * _parity(pivots), packed, pivots


@rule("_linalg_slogdet")
def _slogdet(call: RuleContext, A: Array) -> tuple[Array, ...]:
    packed, pivots, _ = _lu(A.mT if _transposes(call, A) else A)
    diagonal = _diagonal(packed)
    sign = jnp.sign(diagonal).prod(-1) * _parity(pivots)
    return sign, jnp.log(jnp.abs(diagonal)).sum(-1), packed, pivots


def _singular_values(call: RuleContext, x: Array, **options: Any) -> Any:
    call.require(~jnp.isnan(x), f"{call.op}: a matrix holds NaN.")
    # LAPACK may never end on an infinity, and PyTorch gives NaN.
    is_finite = jnp.isfinite(x).all((-2, -1), keepdims=True)
    found = linalg.svd(jnp.where(is_finite, x, 0), **options)
    return jax.tree.map(
        lambda part: jnp.where(
            is_finite if part.ndim == x.ndim else is_finite[..., 0], part, jnp.nan
        ),
        found,
    )


@rule("_linalg_svd")
def _svd(call: RuleContext, A: Array, full_matrices: bool, compute_uv: bool) -> tuple[Any, ...]:
    if compute_uv and not call.unread >= {0, 2}:
        raise NoTranslation("XLA's singular vectors may differ from PyTorch's in sign")
    return None, _singular_values(call, A, compute_uv=False), None


@rule("_linalg_eigh")
def _eigh(call: RuleContext, A: Array, UPLO: str, compute_v: bool) -> tuple[Any, ...]:
    if compute_v and 1 not in call.unread:
        raise NoTranslation("XLA's eigenvectors may differ from PyTorch's in sign")
    return (jnp.linalg.eigvalsh(_hermitian(A, UPLO.upper() == "U")),)


@rule("linalg_pinv.atol_rtol_tensor")
def _pinv(
    call: RuleContext, x: Array, atol: Array | None, rtol: Array | None, hermitian: bool
) -> Array:
    left, values, right = _singular_values(
        call, _hermitian(x, False) if hermitian else x, full_matrices=False
    )
    absolute = jnp.zeros(()) if atol is None else atol
    if rtol is None:
        rtol = jnp.where(absolute > 0, 0, jnp.finfo(x.dtype).eps * max(x.shape[-2:]))
    limit = jnp.maximum(absolute, rtol * values[..., 0])[..., None]
    inverses = jnp.where(values > limit, 1 / values, 0)[..., None, :]
    return matmul(_adjoint(right) * inverses, _adjoint(left))


@rule("linalg_matrix_exp")
def _matrix_exp(x: Array) -> Array:
    """Taylor's series of the matrix halved until its norm is below 1, then squared back."""
    norm = jnp.abs(x).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = jnp.where(jnp.isfinite(norm), jnp.maximum(jnp.frexp(norm)[1], 0), 0)
    small = x * jnp.ldexp(jnp.ones_like(norm), -halvings)
    result = _identity(x)
    for order in range(18 if norm.dtype == jnp.float64 else 11, 0, -1):
        result = _identity(x) + matmul(small, result) / order

    def square(step: Array, result: Array) -> Array:
        return jnp.where(step < halvings, matmul(result, result), result)

    return lax.fori_loop(jnp.zeros((), halvings.dtype), halvings.max(), square, result)


def _geqrf(x: Array) -> tuple[Array, Array]:
    reflectors, scales = jnp.linalg.qr(x, mode="raw")
    return reflectors.mT, scales


@rule("ormqr")
def _ormqr(x: Array, input2: Array, input3: Array, left: bool, transpose: bool) -> Array:
    rows, count = x.shape[-2], input2.shape[-1]
    square = jnp.pad(x[..., :count], [(0, 0)] * (x.ndim - 1) + [(0, rows - count)])
    q = linalg.householder_product(square, input2)
    q = _adjoint(q) if transpose else q
    return matmul(q, input3) if left else matmul(input3, q)


rules(
    {
        "linalg_lu": lambda call, A: _lu_unpack(call, *_lu(A)[:2]),
        "linalg_qr": lambda A, mode: linalg.qr(A, full_matrices=mode == "complete"),
        "linalg_householder_product": lambda x, tau: linalg.householder_product(x, tau),
        "geqrf": _geqrf,
    }
)
