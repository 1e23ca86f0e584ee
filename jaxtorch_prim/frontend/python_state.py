"""Decides whether the Python state that the code changes is harmless, and refuses it if not.

JAX may skip, repeat or reorder a call, and a graph runs no Python. So a change is harmless only if
a call that comes after it returns what a first call does. A cache or a kept activation passes.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.errors import BufferUpdateError, UnsupportedCodeError
from jaxtorch_prim.frontend.flat_code import FlatCode
from jaxtorch_prim.passes.comparing import same_function, same_tensor
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.snapshot.holders import Change
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recording import MADE_UP_VALUES, record, run_trial

# A count that is past any warm-up, and a multiple of the usual periods.
_LATE_COUNT = 2_520_000
_MOST_PATHS_SHOWN = 4


class Traced(NamedTuple):
    """The user's code at one signature."""

    program: Call
    code: FlatCode


def check_python_state(call: Traced, earlier: Traced) -> None:
    """Raises if what `earlier` changes would alter the results of `call`, which may be the same."""
    sequence = _Sequence(call, earlier)
    is_harmless = sequence.is_harmless(late=False)
    if is_harmless and sequence.counters:
        is_harmless = sequence.is_harmless(late=True)
    if is_harmless:
        call.code.scratch_buffers |= sequence.assigned
        return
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
        # A call that follows itself has the same weights and key, and other arguments.
        self._shared = call.code.layout.first_argument if earlier is call else 0
        self._inputs = *call.program.inputs, *earlier.program.inputs[self._shared :]
        self._facts = call.program.trace().facts | earlier.program.trace().facts
        self._device_type = call.program.origin.device_type
        self.assigned: frozenset[str] = frozenset()
        # The paths of the integers that change in every call.
        self.counters: list[str] = []

    def is_harmless(self, *, late: bool) -> bool:
        """With `late`, the code's counters first jump far ahead."""
        after = functools.partial(self._after_earlier, late)
        if (alone := self._call.program.trace().graph) and self._earlier.program.trace().graph:
            second = record(after, self._inputs, self._device_type, self._facts).graph
            if self.assigned:
                inputs = self._call.program.inputs
                alone = record(self._alone, inputs, self._device_type, self._facts).graph
            if alone and second and same_function(alone, second, in_every_output=True):
                return True
        # The graphs may differ only in how they reach a result, so values have the last word.
        for make in MADE_UP_VALUES:
            try:
                expected = self._on_values(self._alone, make)
            except Exception:  # The code rejects these values.
                continue
            with contextlib.suppress(Exception), clean_thread_state():
                found = self._on_values(after, make)
                return len(found) == len(expected) and all(map(same_tensor, expected, found))
            break
        return False

    def _on_values(self, run: Callable[..., Tensors], make: Callable[..., torch.Tensor]) -> Tensors:
        results, _ = run_trial(run, self._inputs, self._device_type, make, self._facts)
        return [result.detach() for result in results]

    def _alone(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        run = self._call.code.run(guard, tensors[: self._count])
        self.assigned |= run.assigned.keys()
        return [*run.results, *run.assigned.values()]

    def _after_earlier(self, late: bool, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        first = self._earlier.code.layout.first_argument - self._shared
        others = list(tensors[self._count :])
        # Made-up values are the same for one shape, and these must differ from the call's own.
        others[first:] = [t * 0.75 if t.is_floating_point() else t for t in others[first:]]
        earlier = self._earlier.code.run(guard, [*tensors[: self._shared], *others])
        self.assigned |= earlier.assigned.keys()
        counts = _counts(guard)
        for holder, key, old, new in (counts[path] for path in self.counters) if late else ():
            holder.write(key, _LATE_COUNT - (new - old))
        run = self._call.code.run(guard, tensors[: self._count], earlier.module)
        if not late and self._earlier is self._call:
            now = _counts(guard)
            self.counters = [p for p in counts.keys() & now.keys() if now[p].new != counts[p].new]
        return [*run.results, *run.assigned.values()]


def _counts(guard: OperatorGuard) -> dict[str, Change]:
    """Returns the latest change to each integer, by its path."""
    assert guard.undo_log is not None
    return {c.path: c for c in guard.undo_log.changes() if type(c.old) is type(c.new) is int}
