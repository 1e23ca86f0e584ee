"""The `lax.scan` of one segment. Each step runs one period of its layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtorch_prim.pytrees.skeleton import StaticValue
from jaxtorch_prim.scan_layers.one_layer import taken_apart
from jaxtorch_prim.scan_layers.segments import Origin

Arrays = dict[str, Any]


class Slot(NamedTuple):
    """One layer of the period."""

    # A `LayerCall`.
    call: StaticValue
    origins: tuple[Origin, ...]
    # For each weight, its stacked name and its name in the layer whose code runs.
    names: tuple[tuple[str, str], ...]
    # How many earlier layers of the period have their weights in the same stacks.
    row: int
    # The types of its result's tensors.
    types: tuple[Any, ...]
    # The layer's buffers that the code may change.
    updates: frozenset[str]
    # A new one after the module has changed.
    program: Any


class Loop(NamedTuple):
    """All that a scan's code depends on, beside the shapes of its operands."""

    slots: tuple[Slot, ...]
    repeats: int
    # The fixed tensors that the first layer gets. The first slot's origins are for later periods.
    first: tuple[Origin, ...]
    # For each stacked name: the segment's first row, and how many rows each period has.
    rows: tuple[tuple[str, int, int], ...]
    is_checkpointed: bool
    keeps_every_result: bool


def run_loop(
    layer_at: Callable[[str, int], Any],
    loop: Loop,
    common: Sequence[Sequence[Arrays]],
    stacked: Sequence[Arrays],
    key: Any,
    fixed: Sequence[Any],
) -> tuple[list[list[Any]], Arrays]:
    """Returns the results of the last period's layers or of all, and the changed stacks of buffers.

    `stacked` has the parameters and the buffers. `common` has, for each slot, those that are not
    stacked.
    """
    period, rows = len(loop.slots), {name: rest for name, *rest in loop.rows}

    def by_period(name: str, array: Any) -> Any:
        start, count = rows[name]
        array = jax.lax.slice_in_dim(array, start, start + count * loop.repeats)
        return array if count == 1 else array.reshape(loop.repeats, count, *array.shape[1:])

    # The first layer's arguments that the period before gives it, and which results those are.
    fed = {i: x.number for i, x in enumerate(loop.slots[0].origins) if x.is_result}
    changing = {name for slot in loop.slots for name, own in slot.names if own in slot.updates}

    def without_fed(results: list[list[Any]]) -> list[list[Any]]:
        last = [None if i in fed.values() else array for i, array in enumerate(results[-1])]
        return [*results[:-1], last]

    def step(carry: Any, inputs: Any) -> Any:
        tables, keys = inputs
        results: list[list[Any]] = []
        updated: dict[str, list[Any]] = {}
        for number, slot in enumerate(loop.slots):
            if results:
                given = [(results[-1] if x.is_result else fixed)[x.number] for x in slot.origins]
            else:
                given = [carry[0].get(i, fixed[x.number]) for i, x in enumerate(loop.first)]
            params, buffers = (
                shared | _own_rows(table, slot, rows)
                for shared, table in zip(common[number], tables, strict=True)
            )
            key = None if keys is None else keys[number]
            layer = layer_at(slot.call.value.path, slot.call.value.position)
            (_, bundle), state, _ = layer._run(params, buffers, key, (slot.call, *given), {})
            results.append([*taken_apart(bundle.values)[1].values()])
            for name, own in slot.names:
                if name in changing:
                    updated.setdefault(name, []).append(state[own])
        carry = {i: results[-1][source] for i, source in fed.items()}, without_fed(results)
        return carry, (updated, results if loop.keeps_every_result else [])

    tables = [{n: by_period(n, x) for n, x in table.items() if n in rows} for table in stacked]
    keys = None if key is None else jax.random.split(key, (loop.repeats, period))
    body = jax.checkpoint(step, prevent_cse=False) if loop.is_checkpointed else step
    blanks = [[*map(jnp.zeros_like, slot.types)] for slot in loop.slots]
    start = {i: fixed[loop.first[i].number] for i in fed}, without_fed(blanks)
    (ends, last), (updated, every) = jax.lax.scan(body, start, (tables, keys), loop.repeats)
    buffers = {}
    for name, columns in updated.items():
        new = jnp.stack(columns, 1)
        new = new.reshape(loop.repeats * len(columns), *new.shape[2:])
        buffers[name] = jax.lax.dynamic_update_slice_in_dim(stacked[1][name], new, rows[name][0], 0)
    if loop.keeps_every_result:
        return [[x[i] for x in slot] for i in range(loop.repeats) for slot in every], buffers
    for i, source in fed.items():
        last[-1][source] = ends[i]
    return last, buffers


def _own_rows(table: Arrays, slot: Slot, rows: Mapping[str, Sequence[int]]) -> Arrays:
    """Returns one layer's weights, of a period's."""
    return {
        own: table[name] if rows[name][1] == 1 else table[name][slot.row]
        for name, own in slot.names
        if name in table
    }
