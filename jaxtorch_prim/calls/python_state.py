"""Decides whether the Python state that the code changes is harmless, and refuses it if not.

JAX may skip, repeat or reorder a call, and a graph runs no Python. So a change is harmless only if
a call that comes after it returns what a first call does. A cache or a kept activation passes.
"""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.calls.counters import Uses
from jaxtorch_prim.calls.flat_code import FlatCode, Rehearsal
from jaxtorch_prim.errors import BufferUpdateError, UnsupportedCodeError
from jaxtorch_prim.guard import global_generators
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph, Node
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.objects import kinds
from jaxtorch_prim.objects.watch import Change
from jaxtorch_prim.passes.comparing import same_function, same_tensor
from jaxtorch_prim.passes.dependence import dependent_storages
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import Run, record
from jaxtorch_prim.tracing.trial import Values, candidates, run_trial

# How many ways through the comparisons of its counters the code is tried on.
_MOST_BRANCHES = 16
# How many calls' worth of entries a log is tried with.
_LONG_HISTORY = 1_000
# What the earlier call's made-up arguments are multiplied by, to move a running minimum or maximum.
_SCALES = 16, 1 / 16
# The same for real arguments, which have to stay on their rare branch.
_NEARBY = 1 + 2**-6
_MOST_PATHS_SHOWN = 4

# Alters what an earlier call has left, before the next call starts.
Interlude = Callable[[list[Change]], None]
# What the earlier call's arguments are multiplied by in each run. None leaves them as they are.
Scales = Sequence[float | None]


class Traced(NamedTuple):
    """The user's code at one signature."""

    program: Call
    code: FlatCode


def check_python_state(call: Traced, earlier: Traced) -> None:
    """Raises if what `earlier` changes would alter the results of `call`, which may be the same.

    Otherwise it tells the call's code which buffers hold no state, and what changes in every call.
    """
    sequence = _Sequence(call, earlier)
    if sequence.is_harmless():
        call.code.scratch_buffers |= sequence.assigned
        call.code.side_effects.moving |= set(sequence.moving) if earlier is call else set()
        return
    raise _refusal(earlier.program.trace().changed, sequence.assigned)


def check_on_values(program: Call, code: FlatCode, values: Tensors, paths: Iterable[str]) -> None:
    """The same for one call, on the values that have led it to change those paths."""
    call = Traced(program, code)
    sequence = _Sequence(call, call, values)
    if not sequence.is_harmless():
        raise _refusal(sorted(paths), sequence.assigned)


def check_across_wrappers(call: Traced, earlier: Traced) -> None:
    """The same for two wrappers of one module, as where one method leaves a loss for another."""
    later_code, earlier_code = call.code.beside(earlier.code)
    sequence = _Sequence(call._replace(code=later_code), earlier._replace(code=earlier_code))
    # The earlier call may fail in the later one's mode.
    if sequence.agrees(_leave) is False:
        paths, name = earlier.program.trace().changed, earlier.program.label
        raise UnsupportedCodeError(
            f"The torch code reads what a call of '{name}' leaves in {_shown(paths)}, but each "
            "call runs on its own copy of the module. Return that value, or wrap one function that "
            "calls both, with method=."
        )


def _shown(paths: Sequence[str]) -> str:
    return ", ".join(f"'{path.removeprefix('module.')}'" for path in paths[:_MOST_PATHS_SHOWN])


def _refusal(paths: Sequence[str], assigned: set[str]) -> UnsupportedCodeError:
    shown = _shown(paths)
    if assigned:
        return BufferUpdateError(
            f"The torch code updates the buffer '{min(assigned)}', and a later call would "
            f"see that. It changes {shown}. Keep all of that in buffers, and call "
            "f.apply_stateful(params, buffers, ...), which returns their new values."
        )
    return UnsupportedCodeError(
        f"The torch code changes {shown}, and a later call would return something else for that. "
        "JAX cannot carry Python state from call to call. Pass it as an argument, keep it in a "
        "buffer and call f.apply_stateful, or set has_side_effect=True."
    )


class _Sequence:
    """Compares a call on its own with the same call after an earlier one."""

    def __init__(self, call: Traced, earlier: Traced, values: Tensors | None = None) -> None:
        """With `values`, both calls run on those alone."""
        self._call, self._earlier, self._values = call, earlier, values
        self._count = len(call.program.inputs)
        # A call that follows itself has the same weights, and another key and other arguments.
        self._same_weights = call.code.layout.weight_count if earlier is call else 0
        self._inputs = *call.program.inputs, *earlier.program.inputs[self._same_weights :]
        self._first_earlier_argument = (
            self._count + earlier.code.layout.weight_count - self._same_weights
        )
        self._facts = call.program.trace().facts | earlier.program.trace().facts
        self._device_type = call.program.origin.device_type
        # Found by the runs: the buffers that they set, and the paths that both calls change.
        self.assigned: set[str] = set()
        self.moving: dict[str, Change] = {}
        self._changed: set[str] = set()  # By the earlier call.
        # What the earlier call assumes of its own arguments says nothing of the later one.
        self._earlier_checks: set[Node] = set()

    def is_harmless(self) -> bool:
        if self._earlier is not self._call:
            return bool(self.agrees(_leave))
        # Most numbers that change are counters that nothing reads, so one sequence is enough.
        agrees, uses = self._with_counters(lambda path: True, ())
        if uses.has_stand_ins and (not agrees or uses.has_escaped or uses.comparisons):
            agrees = self.agrees(_leave) and self._counters_decide_nothing()
        has_logs = any(change.appended for change in self.moving.values())
        # Code that raises past some count, as a solver with a limit does, returns nothing wrong.
        return bool(agrees) and (not has_logs or self.agrees(_lengthen) is not False)

    def _counters_decide_nothing(self) -> bool:
        """Tries both answers of each comparison of the numbers that change in every call."""
        paths = {path for path, change in self.moving.items() if _is_number(change.new)}
        pending: list[tuple[int, ...]] = [()] if paths else []
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return True
            flipped = pending.pop()
            agrees, uses = self._with_counters(paths.__contains__, flipped)
            if uses.has_escaped or agrees is False or (agrees is None and not flipped):
                return False
            later = range(max(flipped, default=-1) + 1, uses.comparisons)
            pending += ((*flipped, number) for number in later)
        return not pending

    def _with_counters(
        self, is_counter: Callable[[str], bool], flipped: tuple[int, ...]
    ) -> tuple[bool | None, Uses]:
        """Also returns what the later call did with those numbers."""
        uses = Uses(flipped)

        def put_stand_ins(changes: list[Change]) -> None:
            uses.restart()
            for change in changes:
                if _is_number(change.new) and is_counter(change.path):
                    change.assign(uses.stand_in(change.new))

        return self.agrees(put_stand_ins), uses

    def agrees(self, interlude: Interlude) -> bool | None:
        """Whether the later call returns what it does alone. None if it raises."""
        after = functools.partial(self._after_earlier, interlude)
        alone = self._call.program.trace().graph if self._values is None else None
        if alone and self._earlier.program.trace().graph:
            run = functools.partial(after, None)
            second = self._graph(run, self._inputs)
            if second:
                nodes = [node for node in second.nodes if node not in self._earlier_checks]
                second = dataclasses.replace(second, nodes=nodes)
            if self.assigned:
                inputs = self._call.program.inputs
                alone = self._graph(self._alone, inputs)
            if alone and second and same_function(alone, second, in_every_output=True):
                return True
            if second and self._reads_earlier_arguments(second):
                return False
        # The graphs may differ only in how they reach a result, so values have the last word.
        if self._values is not None:
            given = [*self._values, *self._values[self._same_weights :]]
            return self._agrees_on(islice(candidates([given]), 1), after, (_NEARBY, None))
        # Made-up values come first: a real input may give zeros, which hide a difference.
        self._changed.clear()
        made_up = candidates(())
        verdict = self._agrees_on(chain(made_up, self._examples()), after, (*_SCALES, None))
        has_missed = not self._changed.issuperset(self._earlier.program.trace().changed)
        if verdict and has_missed and any(self._examples()):
            # Only the examples take the branch that makes a change.
            return self._agrees_on(self._examples(), after, (_NEARBY, None))
        return verdict

    def _agrees_on(
        self, choices: Iterable[Values], after: Callable[..., Tensors], scales: Scales
    ) -> bool | None:
        """The same, on the first values that the code accepts."""
        for values in choices:
            with contextlib.suppress(Exception):
                expected = self._on_values(self._alone, values)
                break
        else:
            return False
        verdicts = []
        for scale in scales:
            with contextlib.suppress(Exception), clean_thread_state():
                found = self._on_values(functools.partial(after, scale), values)
                verdicts.append(
                    len(found) == len(expected) and all(map(same_tensor, expected, found))
                )
        return all(verdicts) if verdicts else None

    def _graph(self, run: Run, inputs: Sequence[Spec]) -> Graph | None:
        assumptions = self._call.program.assumptions()
        answers = {**self._earlier.program.assumptions().answers, **assumptions.answers}
        assumptions = assumptions._replace(answers=answers)
        return record(run, inputs, self._device_type, self._facts, assumptions).graph

    def _examples(self) -> Iterator[Values]:
        others = self._earlier.program.examples()
        for example in self._call.program.examples():
            yield from candidates(
                [[*example, *(others[0][self._same_weights :] if others else ())]]
            )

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
        return self._compared(self._call.code.rehearse(guard, tensors[: self._count]))

    def _after_earlier(
        self, interlude: Interlude, scale: float | None, guard: OperatorGuard, tensors: Tensors
    ) -> Tensors:
        first = self._first_earlier_argument
        arguments = [_varied(tensor, scale) for tensor in tensors[first:]]
        weights = *tensors[: self._same_weights], *tensors[self._count : first]
        states = global_generators.states() if self._facts.impurity else None
        earlier = self._earlier.code.rehearse(guard, [*weights, *arguments])
        self.assigned.update(earlier.assigned)
        if isinstance(guard, Recorder):
            self._earlier_checks = {node for node in guard.nodes if node.is_check}
        # Draws from outside torch are known, and are no part of this question.
        if states:
            global_generators.restore(states)
        for change in earlier.changes:
            if change.node.kind is kinds.GENERATOR:
                change.assign(change.old)
        interlude(earlier.changes)
        later = self._call.code.rehearse(guard, tensors[: self._count], earlier)
        paths = {change.path for change in earlier.changes}
        self._changed |= paths
        self.moving = {change.path: change for change in later.changes if change.path in paths}
        return self._compared(later)

    def _compared(self, run: Rehearsal) -> Tensors:
        """Returns the results. A call that follows itself must leave the same buffers too."""
        self.assigned.update(run.assigned)
        if self._earlier is not self._call:
            return run.results
        return [*run.results, *(run.copy.module.get_buffer(n) for n in sorted(self.assigned))]


def _varied(tensor: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Made-up values are the same for one shape, and the earlier call's must differ."""
    if scale is None:
        return tensor
    if scale == _NEARBY:
        return tensor * scale if Spec.of(tensor).is_inexact else tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.flatten().roll(1).view_as(tensor) * scale
    return (tensor == 0).to(tensor.dtype) if scale > 1 else tensor


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _leave(changes: list[Change]) -> None:
    pass


def _lengthen(changes: list[Change]) -> None:
    for change in changes:
        if appended := change.appended:
            change.assign(change.old + appended * _LONG_HISTORY)
