"""`explain` for a JAX function: how each program that it needs will run."""

import collections
import textwrap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.kinds import Assume, Rows, is_outside, within_rows
from jaxtorch_prim.ir.ragged_rows import RaggedRows
from jaxtorch_prim.primitive.definition import lowered_programs
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import Vmap


def programs_of(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Program]:
    """Returns those that `jax.jit(function)` calls, once JAX has dropped the dead ones."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, (jax.Array, np.ndarray))}

    def on_arrays(given: dict[int, Any]) -> Any:
        own_leaves = [given.get(*pair) for pair in enumerate(leaves)]
        own_args, own_kwargs = jax.tree.unflatten(tree, own_leaves)
        return function(*own_args, **own_kwargs)

    with lowered_programs() as programs:
        jax.jit(on_arrays).lower(arrays)
    return list(dict.fromkeys(programs))


def described(program: Program) -> str:
    reason, graph, loops_over_rows = program.origin.options.backend.summary(program)
    lines = [reason]
    if isinstance(program, Vmap):
        rows = " by ".join(str(level.size) for level in program.levels()) + " rows"
        if loops_over_rows:
            lines.append(f"It loops over {rows}, and runs one row's graph for each.")
        elif graph is not None:
            lines.append(f"It is vectorised over {rows}{_exceptions(graph)}.")
        elif reason.startswith("Backend: eager"):
            lines.append(f"Over {rows}, the Python runs {program.python_runs()}.")
    if graph is not None:
        claims = (node.op.claim for node in graph.nodes if isinstance(node.op, Assume))
        lines += (f"It assumes that {claim}." for claim in dict.fromkeys(claims))
    return f"{program.label}:\n" + textwrap.indent("\n".join(lines), "    ")


def _exceptions(graph: Graph) -> str:
    loops = collections.Counter(
        node.name or str(node.op) for node in graph.nodes if _loops(node.op)
    )
    listed = ", ".join(f"{count} {name}" for name, count in loops.most_common())
    return f", but these operators loop over them: {listed}" if loops else ""


def _loops(op: Any) -> bool:
    if not isinstance(op, Rows):
        return isinstance(op, RaggedRows)
    inner = within_rows(op)
    return not (is_outside(inner) or (isinstance(inner, Draw) and inner.may_replace_kernel))
