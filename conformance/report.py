"""Counts verdicts into the table that docs/conformance.md summarises."""

import collections
import re
from collections.abc import Sequence

from conformance.judge import ALL_BACKENDS, CRASHED, REFUSED, REPLAYED, RIGHT, WRONG, Verdict

_OUTCOMES = RIGHT, REPLAYED, REFUSED, CRASHED, WRONG
# What differs between the messages of one cause.
_PARTICULARS = re.compile(r"cannot trace '.*?'|, at /\S+|\. Use backend=.*| \(all of it is in .*")


def table(verdicts: Sequence[Verdict]) -> str:
    counts = collections.Counter((v.check, v.backend, v.outcome) for v in verdicts)
    lines = [
        "| Check | Backend | Cases | Right | Replayed | Refused | Crashed | Wrong |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for check in dict.fromkeys(verdict.check for verdict in verdicts):
        for backend in ALL_BACKENDS:
            right, *others = (counts[check, backend, outcome] for outcome in _OUTCOMES)
            if total := right + sum(others):
                cells = check, backend, total, f"{right / total:.1%}", *others
                lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines + _inlined(verdicts))


def _inlined(verdicts: Sequence[Verdict]) -> list[str]:
    """How many of the cases backend="xla" gets right with no custom call left."""
    groups = collections.defaultdict(list)
    for v in verdicts:
        if v.left is not None:
            groups[v.check, v.dtype].append(v.outcome == RIGHT and not v.left)
    header = [
        "",
        "| Check on xla | Dtype | Cases | Right with no custom call |",
        "|---|---|--:|--:|",
    ]
    rows = [
        f"| {check} | {dtype} | {len(found)} | {sum(found)} ({sum(found) / len(found):.1%}) |"
        for (check, dtype), found in groups.items()
    ]
    return header + rows if rows else []


def problems(verdicts: Sequence[Verdict]) -> str:
    """Everything that is not right, grouped by its message, and the custom calls left on xla."""
    groups = collections.defaultdict(lambda: collections.defaultdict(set))  # type: ignore[var-annotated]
    for v in verdicts:
        if v.outcome != RIGHT:
            cause = re.sub(
                r"cannot trace '.*?'|, at /\S+|\. Use backend=.*| \(all of.*", "", v.detail
            )
            groups[v.outcome, v.backend, cause[:200]][v.name].add(f"{v.check}/{v.dtype}")
        for op in v.left or ():
            groups["custom call", v.backend, op][v.name].add(f"{v.check}/{v.dtype}")
    return "\n".join(
        f"{outcome} on {backend}: {cause}\n"
        + "".join(f"    {name}: {' '.join(sorted(cases))}\n" for name, cases in names.items())
        for (outcome, backend, cause), names in sorted(groups.items(), reverse=True)
    )
