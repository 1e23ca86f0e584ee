"""Decides whether the Python state that the code changes is harmless, and refuses it if not.

JAX may skip, repeat or reorder a call, and a graph runs no Python. So a change is harmless only if
a call that comes after it returns what a first call does. A cache or a kept activation passes.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.errors import BufferUpdateError, UnsupportedCodeError
from jaxtorch_prim.frontend.flat_code import FlatCode, Run
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.passes.comparing import same_function, same_tensor
from jaxtorch_prim.passes.vectorise import dependent_storages
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.snapshot.holders import Change, Items, RandomGenerator
from jaxtorch_prim.tracing import global_generators
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recording import record
from jaxtorch_prim.tracing.trial import Values, candidates, run_trial

# How many calls to skip ahead by. The second is past any warm-up, and a multiple of usual periods.
_SKIPS = 5, 2_520_000
_LONGEST_HISTORY = 1_000
# What the earlier call's made-up arguments are multiplied by, to move a running minimum or maximum.
_SCALES = 16, 1 / 16
_MOST_PATHS_SHOWN = 4


class Traced(NamedTuple):
    """The user's code at one signature."""

    program: Call
    code: FlatCode


def check_python_state(call: Traced, earlier: Traced) -> frozenset[str]:
    """Raises if what `earlier` changes would alter the results of `call`, which may be the same.

    Returns the buffers that they set, and that so hold no state.
    """
    sequence = _Sequence(call, earlier)
    if sequence.is_harmless(0) and (
        not sequence.counters or all(map(sequence.is_harmless, _SKIPS))
    ):
        return frozenset(sequence.assigned)
    paths = [path.removeprefix("module.") for path in earlier.program.trace().changed]
    shown = ", ".join(f"'{path}'" for path in paths[:_MOST_PATHS_SHOWN])
    if sequence.assigned:
        raise BufferUpdateError(
            f"The torch code updates the buffer '{min(sequence.assigned)}', and a later call would "
            f"see that. It changes {shown}. Keep all of that in buffers, and call "
            "f.apply_stateful(params, buffers, ...), which returns their new values."
        )
    raise UnsupportedCodeError(
        f"The torch code changes {shown}, and a later call would return something else for that. "
        "JAX cannot carry Python state from call to call. Pass it as an argument, keep it in a "
        "buffer and call f.apply_stateful, or set has_side_effect=True."
    )


class _Sequence:
    """Compares a call on its own with the same call after an earlier one."""

    def __init__(self, call: Traced, earlier: Traced) -> None:
        self._call, self._earlier = call, earlier
        self._count = len(call.program.inputs)
        # A call that follows itself has the same weights, and another key and other arguments.
        self._shared = call.code.layout.weight_count if earlier is call else 0
        self._inputs = *call.program.inputs, *earlier.program.inputs[self._shared :]
        self._first_earlier_argument = self._count + earlier.code.layout.weight_count - self._shared
        self._facts = call.program.trace().facts | earlier.program.trace().facts
        self._device_type = call.program.origin.device_type
        # Found by the runs: the buffers that they set, and the numbers and lists that grow.
        self.assigned: set[str] = set()
        self.counters: list[str] = []

    def is_harmless(self, skipped: int) -> bool:
        """With `skipped`, the counters first jump as if that many calls had been made."""
        after = functools.partial(self._after_earlier, skipped)
        if (alone := self._call.program.trace().graph) and self._earlier.program.trace().graph:
            run = functools.partial(after, None)
            second = record(run, self._inputs, self._device_type, self._facts).graph
            if self.assigned:
                inputs = self._call.program.inputs
                alone = record(self._alone, inputs, self._device_type, self._facts).graph
            if alone and second and same_function(alone, second, in_every_output=True):
                return True
            if second and self._reads_earlier_arguments(second):
                return False
        # The graphs may differ only in how they reach a result, so values have the last word.
        for values in self._candidates():
            with contextlib.suppress(Exception):  # The code rejects these values.
                expected = self._on_values(self._alone, values)
                break
        else:
            return False
        verdicts = []
        for scale in (*_SCALES, None):
            with contextlib.suppress(Exception), clean_thread_state():
                found = self._on_values(functools.partial(after, scale), values)
                verdicts.append(
                    len(found) == len(expected) and all(map(same_tensor, expected, found))
                )
        # Code that raises past some count, as a solver with a limit does, returns nothing wrong.
        return all(verdicts) and bool(verdicts or skipped)

    def _candidates(self) -> Iterator[Values]:
        """Made-up values come first: a real input may give zeros, which hide a difference."""
        yield from candidates(())
        others = self._earlier.program.examples()
        for example in self._call.program.examples():
            yield from candidates([[*example, *(others[0][self._shared :] if others else ())]])

    def _reads_earlier_arguments(self, graph: Graph) -> bool:
        earlier = range(self._first_earlier_argument, len(self._inputs))
        dependent = dependent_storages(graph, earlier)
        # Memory that is written to may be scratch space, whose old contents are lost.
        is_certain = dependent.isdisjoint(graph.written)
        return is_certain and any(output.storage in dependent for output in graph.outputs)

    def _on_values(self, run: Callable[..., Tensors], values: Values) -> Tensors:
        results, _ = run_trial(run, self._inputs, self._device_type, values, self._facts)
        return [result.detach() for result in results]

    def _alone(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return self._compared(self._call.code.run(guard, tensors[: self._count]))

    def _after_earlier(
        self, skipped: int, scale: float | None, guard: OperatorGuard, tensors: Tensors
    ) -> Tensors:
        first = self._first_earlier_argument
        arguments = [_varied(tensor, scale) for tensor in tensors[first:]]
        weights = *tensors[: self._shared], *tensors[self._count : first]
        states = global_generators.states() if self._facts.impurity else None
        earlier = self._earlier.code.run(guard, [*weights, *arguments])
        self.assigned.update(earlier.assigned)
        changes = _changes(guard)
        # Draws from outside torch are known, and are no part of this question.
        if states:
            global_generators.restore(states)
        for change in changes.values():
            if isinstance(change.holder, RandomGenerator):
                change.holder.write(change.key, change.old)
            elif skipped and change.path in self.counters:
                change.holder.write(change.key, _skipped_ahead(change, skipped))
        run = self._call.code.run(guard, tensors[: self._count], earlier)
        if not skipped and self._earlier is self._call:
            now = _changes(guard)
            self.counters = [p for p in changes if p in now and _advances(changes[p], now[p])]
        return self._compared(run)

    def _compared(self, run: Run) -> Tensors:
        """Returns the results. A call that follows itself must leave the same buffers too."""
        self.assigned.update(run.assigned)
        if run.module is None or self._earlier is not self._call:
            return run.results
        return [*run.results, *map(run.module.get_buffer, sorted(self.assigned))]


def _varied(tensor: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Made-up values are the same for one shape, and the earlier call's must differ."""
    if scale is None:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.flatten().roll(1).view_as(tensor) * scale
    return (tensor == 0).to(tensor.dtype) if scale > 1 else tensor


def _changes(guard: OperatorGuard) -> dict[str, Change]:
    """Returns the latest change to each path."""
    assert guard.undo_log is not None
    return {change.path: change for change in guard.undo_log.changes()}


def _advances(first: Change, second: Change) -> bool:
    if isinstance(first.holder, Items):
        return len(second.new) > len(first.new) > len(first.old)
    are_numbers = all(isinstance(change.new, numbers.Real) for change in (first, second))
    return are_numbers and first.new != second.new


def _skipped_ahead(change: Change, calls: int) -> object:
    """Returns the value that a counter would have just before call number `calls`."""
    if isinstance(change.holder, Items):
        return change.old + change.new[len(change.old) :] * (min(calls, _LONGEST_HISTORY) - 1)
    start = change.old if isinstance(change.old, numbers.Real) else 0
    step = change.new - start
    # A late count is a multiple of the usual periods, wherever it began.
    return (start if calls <= _LONGEST_HISTORY else 0) + step * (calls - 1)
