"""The lowering to `stablehlo.custom_call`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxtorch_prim._compat.jax_internals import device_count, is_exporting
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.handler import TARGET_NAME
from jaxtorch_prim.runtime.plan import Plan
from jaxtorch_prim.runtime.profiling import named_after
from jaxtorch_prim.runtime.targets import publish

PLATFORMS = ("cpu", "cuda")

# An exported artefact can hold no Python object, and may be called at any later time.
_exported: list[object] = []


def emit_custom_call(
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    program: Program,
    platform: str,
    plan: Plan,
) -> Sequence[Any]:
    """Publishes the plan to the handler, and returns the results of a call to it."""
    for_export = is_exporting(context)
    key, pin = publish(program, platform, plan, for_export=for_export)
    placement = plan.placement
    if for_export:
        _exported.append(pin)
    else:
        context.module_context.add_keepalive(pin)
    layouts = (placement.layouts.get(i) for i in range(len(program.outputs)))
    operand_layouts = (placement.operand_layouts.get(i) for i in range(len(operands)))
    is_alone = device_count(context) == 1
    # XLA would merge the calls of code that draws from NumPy, or move one out of its loop.
    is_impure = plan.facts.impurity is not None
    # And it would drop a call that has nothing to return, but has shapes to check.
    only_checks = program.has_guessed_shapes and all(0 in spec.shape for spec in program.outputs)
    lower = jax.ffi.ffi_lowering(
        TARGET_NAME,
        has_side_effect=program.origin.options.has_side_effect
        or (is_alone and (is_impure or only_checks)),
        operand_layouts=[axes and axes[::-1] for axes in operand_layouts],
        result_layouts=[axes and axes[::-1] for axes in layouts],
        operand_output_aliases=dict(placement.aliases) or None,
    )
    devices = {} if is_alone else {"devices": "many"}
    with named_after(program):
        return lower(context, *operands, name=program.label, key=key, **devices)
