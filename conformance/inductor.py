"""Judges backend="inductor" on groups of entries, since each compilation takes seconds.

The graph backend first tries each entry alone, which compiles nothing. It tells which entries do
not trace or cannot be compiled. The rest share one function. A wrong result names its entry, so a
group is halved only after an error, or where PyTorch's kernels stood in for the compiled code.
"""

import collections
import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from conformance import joint
from conformance.joint import Joint, Lists, Member
from conformance.judge import (
    REPLAYED,
    RIGHT,
    WRONG,
    Verdict,
    compared,
    failure,
    host,
    sample_of,
    settings_for,
)
from conformance.layouts import PLAIN
from jaxtorch_prim.backends.inductor.backend import InductorBackend
from jaxtorch_prim.primitive.definition import lowered_programs
from jaxtorch_prim.programs.program import Program

DEFAULT_CHECKS = tuple(joint.CHECKS)
_GROUP_SIZE = 60
_INDUCTOR = InductorBackend("inductor", needs_graph=True)
# Few entries take indices, so all of them are needed to fill a group.
_RARE_CHECKS = ("indices", "stray_index", "negative_index")

# An outcome and its detail.
Outcome = tuple[str, str]


class _Trial(NamedTuple):
    """What came of running a group once."""

    # One for each member. After an error, they are all the same.
    outcomes: list[Outcome]
    programs: Sequence[Program] = ()
    has_raised: bool = False
    has_run_again: bool = False


def shares(names: Sequence[str], check: str) -> list[Sequence[str]]:
    """Splits the entries into tasks that can run side by side, each of about one group."""
    if check in _RARE_CHECKS:
        return [names]
    return [names[start : start + _GROUP_SIZE] for start in range(0, len(names), _GROUP_SIZE)]


def judge(
    names: Sequence[str], dtype: str, check: str, seed: int | None = None, layout: str = PLAIN
) -> Iterator[Verdict]:
    with settings_for(dtype):
        members = []
        for name in names:
            sample = sample_of(name, dtype, [check], seed, layout)
            if sample and (question := sample.questions.get(check)):
                members.append(joint.member_for(sample.name, sample.subject, check, question))
        outcomes = outcomes_of(members, dtype, check)
    for member in members:
        yield Verdict(member.name, dtype, check, "inductor", *outcomes[member.name])


def outcomes_of(members: Sequence[Member], dtype: str, check: str) -> dict[str, Outcome]:
    """Each member's outcome, by its name."""
    outcomes, groups = {}, collections.defaultdict(list)
    for member in members:
        if outcome := _without_compiling(member, dtype, check):
            outcomes[member.name] = outcome
        else:
            groups[joint.kind(member, check)].append(member)
    for group in groups.values():
        for member, outcome in zip(group, _compiled(group, dtype, check), strict=True):
            outcomes[member.name] = outcome
    return outcomes


def _without_compiling(member: Member, dtype: str, check: str) -> Outcome | None:
    """The member's outcome, if it is decided before Inductor is reached."""
    trial = _trial([member], dtype, check, "graph")
    if trial.outcomes[0][0] != RIGHT:
        return trial.outcomes[0]
    for program in trial.programs:
        graph = program.origin.options.backend.summary(program)[1]
        device_type = program.origin.device_type
        if graph and _INDUCTOR.with_fixed_sizes(graph, device_type).is_varying:
            return REPLAYED, "its sizes depend on values"
    return None


def _compiled(group: Sequence[Member], dtype: str, check: str) -> list[Outcome]:
    trial = _trial(group, dtype, check, "inductor")
    stand_in = _why_replayed(trial)
    if not (trial.has_raised or stand_in):
        return trial.outcomes
    if len(group) == 1:
        return [(REPLAYED, stand_in)] if trial.outcomes[0][0] == RIGHT else trial.outcomes
    middle = len(group) // 2
    halves = _compiled(group[:middle], dtype, check) + _compiled(group[middle:], dtype, check)
    if all(outcome == RIGHT for outcome, _ in halves):
        # The fault needs entries of both halves, and must not be lost for that.
        outcome, detail = trial.outcomes[0] if trial.has_raised else (REPLAYED, stand_in)
        return [(outcome, f"only in a group: {detail}")] * len(group)
    return halves


def _why_replayed(trial: _Trial) -> str:
    """Empty if compiled code gave all the answers."""
    for program in trial.programs:
        reason = program.origin.options.backend.summary(program)[0]
        if not reason.startswith("Backend: inductor"):
            return reason
    return "the compiled code failed, and the call ran again" if trial.has_run_again else ""


def _trial(group: Sequence[Member], dtype: str, check: str, backend: str) -> _Trial:
    inputs = [[*map(host, member.question.inputs)] for member in group]
    with lowered_programs() as programs, _logged() as records:
        try:
            function = jax.jit(joint.asked(group, check, backend))
            if group[0].question.expected is None:
                outcomes = _errors_one_by_one(function, inputs)
            else:
                outcomes = [
                    compared([*map(np.asarray, answer)], member.question.expected or (), dtype)
                    for member, answer in zip(group, function(inputs), strict=True)
                ]
        except Exception as error:
            return _Trial([failure(error)] * len(group), has_raised=True)
        has_run_again = any("ran the call again" in record.getMessage() for record in records)
    return _Trial(outcomes, programs, has_run_again=has_run_again)


def _errors_one_by_one(function: Joint, faulty: Lists) -> list[Outcome]:
    """One member's error would hide the others', so each call has the bad indices of only one.

    Those are in the middle row. The other members get their first row three times.
    """
    sound = [[stack[[0, 0, 0]] for stack in stacks] for stacks in faulty]
    jax.block_until_ready(function(sound))
    outcomes = []
    for position, stacks in enumerate(faulty):
        try:
            jax.block_until_ready(function([*sound[:position], stacks, *sound[position + 1 :]]))
        # JAX raises the second kind from a function that it has run before.
        except (jax.errors.JaxRuntimeError, ValueError):
            outcomes.append((RIGHT, ""))
        else:
            outcomes.append((WRONG, "numbers, where PyTorch raises"))
    return outcomes


@contextlib.contextmanager
def _logged() -> Iterator[list[logging.LogRecord]]:
    """Collects what the package logs, which is the only sign of a call that ran again."""
    logger = logging.getLogger("jaxtorch_prim")
    handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
