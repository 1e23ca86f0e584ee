"""Lowers a graph that calls JAX: pieces of it run in libtorch, and JAX's code goes between them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Outside, Pure, Rows
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.passes.splitting import split_at_outside_calls
from jaxtorch_prim.programs.program import Child, Program
from jaxtorch_prim.tracing.trace import NO_ASSUMPTIONS, Trace


def inlined(op: Any) -> Callable[..., Any]:
    """Returns the function of JAX arrays that an `Outside` stands for, with any batching."""
    if isinstance(op, Outside):
        return op.on_arrays
    if isinstance(op, Pure):
        return inlined(op.op)
    assert isinstance(op, Rows)
    axes = tuple(None if strides is None else 0 for strides in op.strides)
    return jax.vmap(inlined(op.op), axes, axis_size=op.size)


class Piece(Child):
    """The part of a program's graph between two calls of JAX."""

    def __init__(self, parent: Program, trace: Trace, graph: Graph) -> None:
        inputs, outputs = ([*map(Spec.of, values)] for values in (graph.inputs, graph.outputs))
        super().__init__(parent, parent.label, inputs, outputs)
        # There is no Python to fall back on, so an assumption that fails is an error.
        self._trace = dataclasses.replace(
            trace, graph=graph, outputs=self.outputs, assumptions=NO_ASSUMPTIONS
        )

    def _make_trace(self, device_type: str) -> Trace:
        return self._trace


def lower_in_pieces(
    lower: Callable[..., Sequence[Any]],
    platform: str,
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    program: Program,
) -> list[Any]:
    """`lower` is the backend's rule for a program that does not call JAX."""
    trace = program.trace(platform)
    steps, outputs = split_at_outside_calls(trace.require_graph(), platform)
    arrays = list(operands)
    for work, reads in steps:
        given = [arrays[i] for i in reads]
        if isinstance(work, Node):
            rule = mlir.lower_fun(inlined(work.op))
            arrays += rule(_typed(context, work.operands, work.results), *given)
        else:
            typed = _typed(context, work.inputs, work.outputs)
            arrays += lower(platform, typed, *given, program=Piece(program, trace, work))
    return [arrays[i] for i in outputs]


def _typed(context: Any, inputs: Sequence[Value], outputs: Sequence[Value]) -> Any:
    avals_in, avals_out = (
        [jax.core.ShapedArray(spec.shape, jnp.dtype(spec.dtype)) for spec in map(Spec.of, values)]
        for values in (inputs, outputs)
    )
    return context.replace(avals_in=avals_in, avals_out=avals_out)
