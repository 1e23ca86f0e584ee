"""The batch axis that `data_parallel=True` promises, as far as one call's shapes bear it out."""

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.programs.axes import Axis
from jaxtorch_prim.programs.program import Program

PROMISE = "data_parallel=True declares axis 0 of every array argument and result a batch axis"


def batch_axis(call: Program) -> Axis:
    """Returns that axis. Scalars, and arguments whose one row broadcasts, go to shards whole."""
    state_count, first = len(call.origin.layout.buffer_names), call.origin.layout.first_argument
    if state_count and call.origin.options.has_side_effect:
        raise UnsupportedCodeError(
            "data_parallel=True refuses buffer updates, and with has_side_effect=True nothing "
            "watches for them. Use f.apply, or drop data_parallel and use jax.shard_map."
        )
    rows = {i: s.shape[0] for i, s in enumerate(call.inputs) if i >= first and s.shape}
    if not rows:
        raise UnsupportedCodeError(f"{PROMISE}, but no argument has an axis. Drop the option.")
    leader = next((i for i in rows if rows[i] != 1), min(rows))
    size = rows[leader]
    for i in rows:
        if rows[i] not in (size, 1):
            raise UnsupportedCodeError(
                f"{PROMISE}, but one argument is {call.inputs[leader]} and another is "
                f"{call.inputs[i]}. Give an argument that all rows share a leading axis of size "
                "1, or make it a parameter or buffer of a module."
            )
    result_count = len(call.outputs) - state_count
    for i, spec in enumerate(call.outputs[:result_count]):
        if spec.shape[:1] != (size,):
            raise UnsupportedCodeError(
                f"{PROMISE}, but {call.describe_output(i)} is {spec} for a batch of {size}. "
                "Return one value for each row, batch first, and reduce them in JAX."
            )
    return Axis(
        size,
        tuple(0 if rows.get(i) == size else None for i in range(len(call.inputs))),
        (0,) * result_count + (None,) * state_count,
    )
