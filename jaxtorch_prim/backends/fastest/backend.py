"""Lowers each program as the candidate that was quickest. In all else it is the default backend."""

import concurrent.futures
import functools
import textwrap
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxtorch_prim._compat.jax_internals import is_exporting
from jaxtorch_prim.backends.fastest.candidates import CANDIDATES, REPLAY
from jaxtorch_prim.backends.fastest.choices import remembered
from jaxtorch_prim.backends.fastest.subject import CannotTune, Subject, subject_of
from jaxtorch_prim.backends.fastest.tuning import Choice, measured
from jaxtorch_prim.backends.inductor.compiler import CompilationFailed
from jaxtorch_prim.backends.replay.backend import DEFAULT, ReplayBackend
from jaxtorch_prim.errors import SetupError
from jaxtorch_prim.passes.workload import is_small
from jaxtorch_prim.programs.origin import Summary
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.handler import disband_own_team


class _Tuned(NamedTuple):
    choice: Choice
    subject: Subject | None = None


_known: weakref.WeakKeyDictionary[Program, dict[str, _Tuned]] = weakref.WeakKeyDictionary()
# By the user's call: the winner of its latest forward pass on a CPU, and whether that is small.
_forward_winners: weakref.WeakKeyDictionary[Program, tuple[str, bool]] = weakref.WeakKeyDictionary()


class FastestBackend(ReplayBackend):
    def lower(self, platform: str, context: Any, *operands: Any, program: Program) -> Sequence[Any]:
        if is_exporting(context) or self.calls_jax(program, platform):
            # The pieces between calls of JAX come back here, each on its own.
            return super().lower(platform, context, *operands, program=program)
        choice, subject = _tuned(program, platform)
        if subject is not None:
            (winner,) = (c for c in CANDIDATES if c.name == choice.winner)
            try:
                return winner.lower(subject, platform, context, *operands, program=program)
            except (CompilationFailed, SetupError) as error:
                # Another machine of the job may have chosen what this one cannot compile.
                message = f"'{program.label}' runs on the graph backend, not {winner.name}: {error}"
                warnings.warn(message, stacklevel=1)
        return DEFAULT.lower(platform, context, *operands, program=program)

    def summary(self, program: Program) -> Summary:
        default = super().summary(program)
        if self.calls_jax(program, program.origin.device_type):
            return default
        choice, subject = _tuned(program, program.origin.device_type)
        if choice.obstacle or subject is None:
            return default._replace(
                reason=f"{default.reason}\nNothing was timed: {choice.obstacle}."
            )
        rows = (f"{name}: {_shown(outcome)}" for name, outcome in choice.outcomes.items())
        table = textwrap.indent("\n".join(rows), "    ")
        reason = f"Backend: {choice.winner}, because it was the fastest of these:\n{table}"
        if choice.winner == REPLAY.name:
            return default._replace(reason=reason)
        return Summary(reason, subject.trace.graph)


def _shown(outcome: float | str) -> str:
    return outcome if isinstance(outcome, str) else f"{outcome * 1e6:,.0f} µs"


def _tuned(program: Program, device_type: str) -> _Tuned:
    known = _known.setdefault(program, {})
    if device_type not in known:
        try:
            known[device_type] = _tune(program, device_type)
        except CannotTune as why:
            known[device_type] = _Tuned(Choice.untimed(why))
    return known[device_type]


def _tune(program: Program, device_type: str) -> _Tuned:
    if program.origin.options.has_side_effect:
        raise CannotTune("it has side effects")
    if device_type != program.origin.device_type:
        raise CannotTune(f"it was traced for {program.origin.device_type}")
    try:
        jax.local_devices(backend=device_type)
    except RuntimeError:
        raise CannotTune(f"JAX has no {device_type} device") from None
    subject = subject_of(program, device_type)
    # Libtorch's candidates would be timed beside a second team, which slows them severalfold.
    disband_own_team()
    is_light, after = is_small(subject.trace.require_graph()), None
    if program.residual_inputs and program.root in _forward_winners:
        winner, was_light = _forward_winners[program.root]
        # Beside a large backward pass, a small forward one is of no account.
        after = None if was_light and not is_light else winner
    measure = functools.partial(measured, program, subject, device_type, after)
    choice = _on_a_new_thread(lambda: remembered(subject.replayed, device_type, measure))
    if device_type == "cpu" and len(subject.results) < len(program.outputs):
        _forward_winners[program.root] = choice.winner, is_light
    return _Tuned(choice, subject)


def _on_a_new_thread(function: Callable[[], Choice]) -> Choice:
    """It is a daemon, so that an interrupt of the caller ends the process without waiting."""
    future = concurrent.futures.Future[Choice]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxtorch_prim timing", daemon=True).start()
    return future.result()
