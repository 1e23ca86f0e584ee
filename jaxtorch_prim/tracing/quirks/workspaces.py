"""The results that kernels keep for their backward pass, which fake kernels describe wrongly.

With their true sizes in the graph they can be residuals, and no forward kernel has to run twice.
"""

from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.tracing.quirks import probing

aten = torch.ops.aten

# A smaller matrix is factored again in less time than a determinant's steps take to call.
_LEAST_SIDE = 32


def true_results(op: Any, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    """Returns fake results like the real kernel's, or None to leave that to torch's fake kernel."""
    if isinstance(op, Draw) and op.op in table.SEEDS_ON_HOST:
        with fake_mode:
            result, logsumexp, *seeds = op.op(*args[1:], **kwargs)
            return result, logsumexp, *(torch.empty_like(seed, device="cpu") for seed in seeds)
    if op in table.HAS_WORKSPACE:
        if operator(op).name == "_embedding_bag":
            # No result's shape depends on the table's length, and tables can be huge.
            padding = operator(op).argument("padding_idx", args, kwargs)
            with fake_mode:
                args = args[0][: max(padding, 0) + 1], *args[1:]
        return probing.measured(op, args, kwargs, fake_mode)
    return None


def with_own_workspaces(execute: Callable[..., Any], op: Any, args: Any) -> Any:
    """Returns a backward kernel's arguments, in a form that a residual can provide."""
    if op not in table.WRITES_WORKSPACE and op not in table.GPU_ATTENTION_BACKWARD:
        return args
    positions, args = operator(op).positions, list(args)
    if op in table.WRITES_WORKSPACE:
        args[positions["reserve"]] = execute(aten.clone.default, (args[positions["reserve"]],), {})
    elif not args[positions["dropout_p"]]:
        # It draws nothing, and the forward kernel's seeds may be on the host.
        for position in (positions["philox_seed"], positions["philox_offset"]):
            seed = args[position]
            where = {"dtype": seed.dtype, "device": args[0].device}
            args[position] = execute(aten.empty.memory_format, (list(seed.shape),), where)
    return tuple(args)


def determinant(execute: Callable[..., Any], op: OpOverload, results: Any, factors: Any) -> Any:
    """Returns the results with these LU factors. For a large matrix the rest come from those too.

    The steps are the kernel's own, so the bits are the same, and the kernel is then never run.
    """

    def run(op: OpOverload, *args: Any) -> Any:
        return execute(op, args, {})

    lu, pivots = factors
    if lu.shape[-1] < _LEAST_SIDE:
        return *results[:-2], *factors
    options = {"dtype": pivots.dtype, "device": pivots.device}
    unmoved = execute(aten.arange.start, (1, lu.shape[-1] + 1), options)
    swaps = run(aten.sum.dim_IntList, run(aten.ne.Tensor, unmoved, pivots), [-1])
    sign = run(aten.rsub.Scalar, run(aten.fmod.Scalar, swaps, 2), 1, 2)
    diagonal = run(aten.diagonal.default, lu, 0, -2, -1)
    if operator(op).name == "_linalg_det":
        return run(aten.mul.Tensor, sign, run(aten.prod.dim_int, diagonal, -1)), *factors
    signs = run(aten.prod.dim_int, run(aten.sgn.default, diagonal), -1)
    logarithms = run(aten.log.default, run(aten.abs.default, diagonal))
    return run(aten.mul.Tensor, signs, sign), run(aten.sum.dim_IntList, logarithms, [-1]), *factors


def lu_factors(
    execute: Callable[..., Any], matrix: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the LU factors that a determinant's derivative expects.

    For a contiguous matrix they are its transpose's, and a later pass may change the layout.
    """
    if matrix.is_contiguous() and not matrix.is_complex():
        matrix = execute(aten.transpose.int, (matrix, -2, -1), {})
    return execute(aten.linalg_lu_factor_ex.default, (matrix,), {})[:2]
