"""What `explain` says of a call on any backend: obstacles, assumptions and its gradient's cost."""

import collections
import contextlib
import textwrap

from jaxtorch_prim.ir.kinds import Assume
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.residuals import WithResiduals
from jaxtorch_prim.tracing.survey import Survey
from jaxtorch_prim.tracing.trial import candidates, run_trial


def findings(call: Call) -> list[str]:
    """Returns paragraphs. Code that must not run ahead of time gets none."""
    if not call.is_traced or call.origin.options.has_side_effect:
        return []
    sections = {
        "Obstacles to tracing": _obstacles(call),
        "Assumed, and checked in each call": _assumptions(call),
        "A gradient in all floating-point parameters and arguments": _gradient(call),
    }
    return [
        f"{title}:\n" + textwrap.indent("\n".join(lines), "    ")
        for title, lines in sections.items()
        if lines
    ]


def _obstacles(call: Call) -> list[str]:
    trace = call.trace()
    if trace.graph:
        return []
    for values in candidates(call.examples()) if trace.outputs is not None else ():
        with contextlib.suppress(Exception):  # The code rejects these values.
            _, survey = run_trial(
                call, call.inputs, call.origin.device_type, values, trace.facts, Survey
            )
            assert isinstance(survey, Survey)
            return survey.obstacles() or [trace.obstacle]
    return [trace.obstacle]


def _assumptions(call: Call) -> list[str]:
    trace = call.trace()
    if trace.graph is None or not call.origin.options.backend.runs_graphs:
        return []
    claims = [node.op.claim for node in trace.graph.nodes if isinstance(node.op, Assume)]
    if not trace.may_fall_back:
        return [*dict.fromkeys(claims), "Any other call fails."] if claims else []
    claims = claims or ["no operator raises an error that the code would catch"]
    return [*dict.fromkeys(claims), "Any other call records its own path, or runs the Python."]


def _gradient(call: Call) -> list[str]:
    state = call.origin.layout.buffer_inputs
    wrt = tuple(i for i, spec in enumerate(call.inputs) if spec.is_inexact and i not in state)
    try:
        call.check_differentiable()
        if not wrt or not (of := call.outputs_with_tangents(wrt)):
            return []
        jvp = call.linearize(wrt, of)[1].program
        backward = jvp.transpose(jvp.linear_inputs, tuple(range(len(of)))).program
        runs_graphs, trace = call.origin.options.backend.runs_graphs, call.trace()
        if runs_graphs and trace.graph:
            trace = (backward.bare().program if trace.graph.is_varying else backward).trace()
            if trace.wants_answers and not call.origin.options.backend.needs_graph:
                return [f"gets its graph from its first call, since {trace.obstacle}"]
            if trace.graph is None:
                return [f"has no graph: {trace.obstacle}"]
        if isinstance(backward, WithResiduals) and backward.handover.joint is None:
            if runs_graphs and trace.graph:
                return ["keeps the forward graph's values from its second step on"]
            return ["keeps autograd's tape from its second step on, and then repeats nothing"]
        repeated = backward.repeated() if isinstance(backward, WithResiduals) else None
    except Exception as error:
        return [f"fails: {error}"]
    if repeated is None:
        return ["repeats the whole forward pass"]
    counts = collections.Counter(node.name or str(node.op) for node in repeated)
    listed = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    return [f"repeats these operators: {listed}" if listed else "repeats nothing"]
