"""The record of each test's outcome, and its summary, with failures grouped by their cause."""

import collections
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

OUTCOMES = "outcomes.jsonl"
# In the order in which a test goes through them.
STATES = ("not started", "running", "passed", "skipped", "failed")
LACKS = "it needs "
_CAUSES_SHOWN = 4
# An error in a compiled call quotes one of these before it says what went wrong.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(  .*\n)*")


class Outcome(NamedTuple):
    # Pytest's id of a test, or of a file that could not be imported.
    test: str
    state: str
    reason: str = ""
    # The file and line that raised.
    place: str = ""


def one_line(message: str) -> str:
    line = " ".join(_TRACEBACK.sub("", message).split())
    return line if len(line) <= 200 else f"{line[:197]}..."


def append(path: Path, outcomes: list[Outcome]) -> None:
    with path.open("a") as file:
        file.writelines(f"{json.dumps(outcome)}\n" for outcome in outcomes)


def read(path: Path) -> list[Outcome]:
    """Returns the furthest state that each test reached. Of two failures, the first is kept."""
    if not path.exists():
        return []
    latest: dict[str, Outcome] = {}
    # What follows the last line break is empty, or was cut off when the process was killed.
    for line in path.read_text().split("\n")[:-1]:
        outcome = Outcome(*json.loads(line))
        earlier = latest.setdefault(outcome.test, outcome)
        if STATES.index(outcome.state) > STATES.index(earlier.state):
            latest[outcome.test] = outcome
    return list(latest.values())


def is_failed_assertion(outcome: Outcome) -> bool:
    """True for a wrong value, as opposed to an error, a crash or a hang."""
    return outcome.reason.startswith(("AssertionError", "assert "))


def summary(outcomes: list[Outcome], settings: Mapping[str, str]) -> list[str]:
    """`settings` are the environment variables that the tests ran with."""
    in_state = {state: [o for o in outcomes if o.state == state] for state in STATES}
    counts = [f"{len(tests)} {state}" for state, tests in in_state.items() if tests]
    lines = [", ".join(counts) or "No test was collected."]
    lines += [f"Was running at the end: {outcome.test}" for outcome in in_state["running"]]

    left_out = collections.defaultdict(set)
    for outcome in in_state["skipped"]:
        if outcome.reason.startswith(LACKS):
            left_out[outcome.reason].add(Path(outcome.test.partition("::")[0]).name)
    for reason, files in left_out.items():
        lines.append(f"Left out, since {reason}: {', '.join(sorted(files))}")

    causes = _by_cause(in_state["failed"])
    shown = causes[:_CAUSES_SHOWN]
    # Errors come first, but must not crowd out every wrong value.
    wrong = [tests for tests in causes if is_failed_assertion(tests[0])]
    shown += [tests for tests in wrong[:1] if tests not in shown]
    for tests in shown:
        first = tests[0]
        command = [f"{name}={value}" for name, value in settings.items()]
        command += ["python3 -m pytest", shlex.quote(first.test)]
        place = f" (at {first.place})" if first.place else ""
        lines.append(f"{len(tests)} x {first.reason}{place}")
        lines.append(f"    {' '.join(command)}")
    if rest := [tests for tests in causes if tests not in shown]:
        lines.append(f"{sum(map(len, rest))} more failed, from {len(rest)} other causes.")
    return lines


def _by_cause(failed: list[Outcome]) -> list[list[Outcome]]:
    """Groups failures that differ only in numbers. Errors come first, and then large groups."""
    groups = collections.defaultdict(list)
    for outcome in failed:
        message = "" if is_failed_assertion(outcome) else re.sub(r"\d+", "", outcome.reason)
        groups[outcome.place, message].append(outcome)
    return sorted(groups.values(), key=lambda tests: (is_failed_assertion(tests[0]), -len(tests)))
