"""Lowers JAX code that uses 64-bit types into a module that may not."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxtorch_prim._compat.lookup import require_attributes

require_attributes(mlir.LoweringRuleContext, "dim_var_values")
require_attributes(mlir.ModuleContext, "lowering_cache", "cached_primitive_lowerings")


def lower_with_x64(
    function: Callable[..., Any], context: mlir.LoweringRuleContext, operands: Sequence[Any]
) -> Any:
    """`function` sees its operands' shapes and dtypes alone, and nothing of a mesh."""
    avals: Sequence[Any] = context.avals_in
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
    context = dataclasses.replace(context, avals_in=plain)
    if context.dim_var_values and not jax.config.jax_enable_x64:  # type: ignore[attr-defined, unused-ignore]
        # Every function of an export for several platforms takes the platform's number, as the
        # default integer. So the functions made in here cannot be shared with those outside.
        wide = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
        context.dim_var_values = [stablehlo.convert(wide, x) for x in context.dim_var_values]
        context.module_context = context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        )
    with jax.enable_x64(True):
        return mlir.lower_fun(function)(context, *operands)
