"""Measures the candidates for one program, within a budget."""

import functools
import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.backends.fastest import timing
from jaxtorch_prim.backends.fastest.candidates import (
    CANDIDATES,
    REPLAY,
    Candidate,
    Standing,
    is_xla,
)
from jaxtorch_prim.backends.fastest.samples import sample_for
from jaxtorch_prim.backends.fastest.subject import CannotTune, Subject
from jaxtorch_prim.backends.inductor.compiler import time_limit
from jaxtorch_prim.backends.outside import Piece
from jaxtorch_prim.backends.progress import LOG, NOTICE_SECONDS, announced
from jaxtorch_prim.backends.stablehlo.backend import plain_settings
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.exchange.arrays import to_jax
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.program import Program

_VARIABLE, _DEFAULT_SECONDS = "JAXTORCH_PRIM_TUNING_SECONDS", 90
# Timing holds a copy of the operands, and two of the results.
_MOST_BYTES = 1 << 30
# A candidate must be this much quicker than those before it, or noise would decide.
_MARGIN = 0.97
# A step that mixes XLA and libtorch pays the fixed costs of both, and their idle threads spin and
# hinder each other. Timing a program alone cannot show that.
_CHANGE_OF_THREADS = 2
# Each candidate gets a first look. Those within this factor of the best are then timed in rounds.
_FIRST_LOOK_SECONDS, _HOPELESS, _ROUNDS = 0.2, 3, 7


class Choice(NamedTuple):
    winner: str
    # For each candidate: the seconds of a call, or why it was not timed.
    outcomes: dict[str, float | str]
    # Why nothing was timed, if so.
    obstacle: str = ""

    @staticmethod
    def untimed(why: object) -> "Choice":
        return Choice(REPLAY.name, {}, str(why))


def budget() -> int:
    """The seconds that one program's measurement may take."""
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_SECONDS)
    if not text.isdecimal():
        raise InvalidValueError(f"{_VARIABLE} is {text!r}. Set it to a whole number of seconds.")
    return int(text)


def measured(program: Program, subject: Subject, device_type: str, after: str | None) -> Choice:
    """Raises CannotTune. Call it on a new thread, which has none of the user's JAX settings.

    `after` is the candidate whose threads will have just run, if there is one.
    """
    graph = subject.trace.require_graph()
    if not budget():
        raise CannotTune(f"{_VARIABLE} is 0")
    if sum(v.span * v.dtype.itemsize for v in (*graph.inputs, *graph.outputs)) > _MOST_BYTES:
        raise CannotTune("its operands and results take over 1 GB, which timing would copy")
    with (
        plain_settings(),
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_device(jax.local_devices(backend=device_type)[0]),
    ):
        return _Contest(program, subject, device_type).run(after)


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class _Contest:
    def __init__(self, program: Program, subject: Subject, device_type: str) -> None:
        self._program, self._subject, self._device_type = program, subject, device_type
        self._start = time.monotonic()
        self._deadline = self._start + budget()
        with clean_thread_state():
            operands, self._library_share = sample_for(program, subject.replayed, device_type)
        self._arrays = to_jax(list(operands), copy=True)
        self._runs: dict[str, timing.Run] = {}
        self._times: dict[str, float] = {}

    def run(self, after: str | None) -> Choice:
        try:
            self._enter(REPLAY, self._compiled(REPLAY, self._subject.replayed))
        except Exception as error:
            raise CannotTune(
                f"the default failed on the values at hand: {_summary(error)}"
            ) from None
        expected = self._runs[REPLAY.name]()
        faults = {candidate.name: self._try(candidate, expected) for candidate in CANDIDATES[1:]}
        bound = _HOPELESS * min(self._times.values())
        finalists = {name: run for name, run in self._runs.items() if self._times[name] < bound}
        rounds = timing.side_by_side(finalists, _ROUNDS, self._deadline)
        # One candidate's threads can hinder the next, and at its first look none ran beside it.
        times = {name: min(seconds, self._times[name]) for name, seconds in rounds.items()}
        costs = {c.name: times[c.name] - c.head_start for c in CANDIDATES if c.name in times}
        for name in costs:
            if after is not None and is_xla(name) != is_xla(after):
                costs[name] *= _CHANGE_OF_THREADS
        winner = functools.reduce(lambda a, b: b if costs[b] < _MARGIN * costs[a] else a, costs)
        times = self._times | times
        if time.monotonic() - self._start > NOTICE_SECONDS:
            share = times[winner] / times[REPLAY.name]
            message = "jaxtorch_prim: '%s' will run on %s, in %.2g of the default's time."
            LOG.warning(message, self._program.label, winner, share)
        return Choice(winner, {c.name: faults.get(c.name) or times[c.name] for c in CANDIDATES})

    def _try(self, candidate: Candidate, expected: Sequence[jax.Array]) -> str | None:
        """Enters the candidate, or returns why not."""
        graph, default = self._subject.trace.require_graph(), self._times[REPLAY.name]
        seconds_left = self._deadline - time.monotonic()
        best = min(self._times.values())
        standing = Standing(seconds_left, default, best, self._library_share)
        if objection := candidate.objection(self._subject, standing):
            return f"skipped, as {objection}"
        notice = (
            f"compiling '{self._program.label}' as \"{candidate.name}\" to time it, within "
            f"{math.ceil(seconds_left)} s. Later runs will reuse the choice."
        )
        try:
            with announced(notice), time_limit(seconds_left):
                run = self._compiled(candidate, graph)
            wrong = timing.first_difference(run(), expected, timing.tolerance_for(graph))
        except Exception as error:
            return f"failed: {_summary(error)}"
        if wrong is not None:
            return f"rejected, as result {wrong} differs from the default's"
        self._enter(candidate, run)
        return None

    def _enter(self, candidate: Candidate, run: timing.Run) -> None:
        self._runs[candidate.name] = run
        soon = min(self._deadline, time.monotonic() + _FIRST_LOOK_SECONDS)
        self._times |= timing.side_by_side({candidate.name: run}, 3, soon)

    def _compiled(self, candidate: Candidate, graph: Graph) -> timing.Run:
        """It runs as a program of its own, which fails where the real one would run Python."""
        alone = Piece(self._program, self._subject.trace, graph)
        alone.label, alone.residual_inputs = f"{alone.label}/timed", self._program.residual_inputs
        rule = functools.partial(candidate.lower, self._subject)
        return timing.compiled(rule, alone, self._arrays)
