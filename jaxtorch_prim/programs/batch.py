"""The batch axis that `data_parallel=True` promises, and the checks on that promise."""

from typing import TYPE_CHECKING

from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.errors import Refusal
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.operators import operator

if TYPE_CHECKING:
    from jaxtorch_prim.programs.call import Call

PROMISE = "data_parallel=True declares axis 0 of every array argument and result a batch axis"


def batch_axis(call: "Call") -> Axis:
    """Scalars, and arguments whose single row broadcasts, go to every shard whole."""
    first = call.first_argument
    rows = {i: s.shape[0] for i, s in enumerate(call.inputs) if i >= first and s.shape}
    if not rows:
        raise Refusal(f"{PROMISE}, but no argument has an axis. Drop the option.")
    leader = next((i for i in rows if rows[i] != 1), min(rows))
    size = rows[leader]
    for i in rows:
        if rows[i] not in (size, 1):
            raise Refusal(
                f"{PROMISE}, but one argument is {call.inputs[leader]} and another is "
                f"{call.inputs[i]}. Give an argument that all rows share a leading axis of size "
                "1, or make it a parameter or buffer of a module."
            )
    result_count = len(call.outputs) - call.body.state_count
    for i, spec in enumerate(call.outputs[:result_count]):
        if spec.shape[:1] != (size,):
            raise Refusal(
                f"{PROMISE}, but {call.describe_output(i)} is {spec} for a batch of {size}. "
                "Return one value for each row, batch first, and reduce them in JAX."
            )
    return Axis(
        size,
        tuple(0 if rows.get(i) == size else None for i in range(len(call.inputs))),
        (0,) * result_count + (None,) * call.body.state_count,
    )


def check_no_batch_statistics(graph: Graph, size: int) -> None:
    """The commonest way to mix rows that no shape shows."""
    for node in graph.nodes:
        if node.overload is None or node.op is not node.overload:
            continue
        info = operator(node.overload)
        uses_batch = "batch_norm" in info.name and info.argument("training", node.args, node.kwargs)
        # Instance normalisation is the same operator, on the batch folded into one row.
        if uses_batch and size > 1 and node.args[0].shape[0] > 1:
            raise Refusal(
                f"{PROMISE} whose rows are independent, but batch normalisation mixes them. Use "
                "running statistics, or drop the option and call it inside jax.shard_map for "
                "statistics per shard."
            )
