"""Runs a graph that holds only for some values, and leaves the others to `paths`."""

import functools
from collections.abc import Callable

import torch

from jaxtorch_prim.backends import paths
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.plan import Placement, Plan

# After each further failure in a row, twice as many calls skip the graph, up to this many.
_MOST_SKIPPED = 255


def with_fallback(program: Program, plan: Plan, plan_graph: paths.PlanGraph) -> Plan:
    """The graph must not write to an operand, so that a failed attempt changes nothing."""
    assert not plan.placement.aliases
    return plan._replace(
        build=functools.partial(_build, program, plan, plan_graph), has_fallback=True
    )


def _build(
    program: Program, plan: Plan, plan_graph: paths.PlanGraph, device: torch.device
) -> Callable[..., Tensors]:
    run_graph = paths.built(plan, device)
    run_other_path = paths.build(program, plan.facts, plan_graph, device)
    count = len(program.inputs)
    # A backward graph checks its ticket first, and has to follow its forward pass.
    most_skipped = 0 if program.residual_inputs else _MOST_SKIPPED
    failures = to_skip = 0

    def run(*operands: torch.Tensor) -> Tensors:
        nonlocal failures, to_skip
        if to_skip > 0:
            to_skip -= 1
        else:
            try:
                results = run_graph(*operands)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                to_skip = min(2**failures - 1, most_skipped)
                failures += to_skip < most_skipped
            else:
                failures = 0
                return results
        results = run_other_path(*operands[:count])
        _fill(plan.placement, operands[count:], results)
        return results

    return run


def _fill(placement: Placement, buffers: Tensors, results: Tensors) -> None:
    """Writes the results that the graph would have computed in XLA's buffers."""
    for position, buffer in zip(placement.results, buffers, strict=True):
        result = results[position]
        if order := placement.layouts.get(position):
            result = result.permute(order)
        buffer.view(result.shape).copy_(result)
