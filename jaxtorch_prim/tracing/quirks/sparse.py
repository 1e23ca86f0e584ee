"""Records a product with a fixed sparse matrix, in operators on dense tensors.

Each row of the product is a weighted sum of some rows of the dense factor, which is what an
embedding bag computes. Autograd works above the recorder, and so still sees the sparse product.
"""

from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import EMBEDDING_BAG, OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.tracing.traced_tensors import NOT_STRIDED

aten = torch.ops.aten

_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_SUM_MODE = 0


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _LAYOUTS


def product(
    recorder: Any, op: OpOverload, args: Any, kwargs: Any, fixed: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`fixed(recorder, matrix)` returns a copy whose values the graph checks."""

    def run(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        return recorder.execute(op, args, kwargs)

    if op not in table.SPARSE_PRODUCTS or not _is_plain_product(*args[-2:], *args[:-2]):
        raise recorder.stop(TracingError(NOT_STRIDED))
    *addends, left, right = args
    is_left = is_sparse(left)
    dense = recorder.as_fake(right if is_left else left)
    bags = _as_bags(fixed(recorder, left if is_left else right), is_transposed=not is_left)
    recorder.adopt(bags)
    if dense.ndim == 1:
        column = run(aten.unsqueeze.default, dense, 1)
        result = run(aten.squeeze.dim, _summed(run, column, *bags), 1)
    elif is_left:
        result = _summed(run, dense, *bags)
    else:
        result = _row_major(
            run, run(aten.t.default, _summed(run, run(aten.t.default, dense), *bags))
        )
    if (alpha := kwargs.get("alpha", 1)) != 1:
        result = run(aten.mul.Tensor, result, alpha)
    # With a `beta` of zero torch ignores the addend, even its NaNs.
    if addends and (beta := kwargs.get("beta", 1)) != 0:
        result = run(aten.add.Tensor, result, addends[0], alpha=beta)
    return result


def _is_plain_product(left: torch.Tensor, right: torch.Tensor, *addends: torch.Tensor) -> bool:
    """Anything else runs eagerly, and gets PyTorch's own result or error."""
    if is_sparse(left) == is_sparse(right) or any(map(is_sparse, addends)):
        return False
    matrix = left if is_sparse(left) else right
    has_one_dtype = len({tensor.dtype for tensor in (left, right, *addends)}) == 1
    is_matrix = matrix.ndim == 2 and not matrix.dense_dim()
    fits = left.shape[-1] == right.shape[0] and 0 not in (*left.shape, *right.shape)
    return is_matrix and fits and has_one_dtype and matrix.is_floating_point()


def _as_bags(matrix: torch.Tensor, is_transposed: bool) -> list[torch.Tensor]:
    """Returns the entries' columns, where each row's entries start, and their values."""
    with no_dispatch_modes():
        entries = matrix.detach().to_sparse_coo()
        entries = (entries.t() if is_transposed else entries).coalesce()
        rows, columns = entries.indices()
        starts = torch.searchsorted(rows, torch.arange(len(entries), device=rows.device))
        return [columns.clone(), starts, entries.values().clone()]


def _summed(
    run: Callable[..., Any],
    dense: torch.Tensor,
    columns: torch.Tensor,
    starts: torch.Tensor,
    values: torch.Tensor,
) -> torch.Tensor:
    rows = _row_major(run, dense)
    return run(EMBEDDING_BAG, rows, columns, starts, False, _SUM_MODE, False, values)[0]


def _row_major(run: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor
    return run(aten.clone.default, tensor, memory_format=torch.contiguous_format)
