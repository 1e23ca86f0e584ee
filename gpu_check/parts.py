"""The three kinds of part: what each runs, and how to read what it found."""

import abc
import collections
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check import failures


class Findings(NamedTuple):
    # For the summary.
    lines: list[str]
    # False if nothing was checked or timed, which is no pass whatever the exit status.
    has_results: bool


@dataclasses.dataclass
class Part(abc.ABC):
    """One child process. It has a CUDA context of its own, so it cannot spoil the next part."""

    name: str
    # Which tests or benchmarks to run, as options for the program.
    selection: list[str] = dataclasses.field(default_factory=list)
    # Its expected time, relative to the other parts'.
    weight: float = 1
    # Environment variables.
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def arguments(self, folder: Path, seconds: float) -> list[str]:
        """Returns Python's arguments, for a run of at most so long that writes into `folder`."""

    @abc.abstractmethod
    def findings(self, folder: Path, output: str) -> Findings:
        """Reads what the run left, which may have been killed at any point."""


class SelfCheck(Part):
    def arguments(self, folder: Path, seconds: float) -> list[str]:
        return ["-m", "jaxtorch_prim"]

    def findings(self, folder: Path, output: str) -> Findings:
        passed = re.findall(r"^  ok ", output, re.MULTILINE)
        # A failure's message is indented further than its name.
        failed = re.findall(r"^  FAILED  (.*)\n((?:(?: {10}.*)?\n)*)", output, re.MULTILINE)
        lines = [f"{len(passed)} passed, {len(failed)} failed"]
        lines += [f"{name}: {failures.one_line(message)}" for name, message in failed]
        lines += re.findall(r"^  (layout kernels: .*)", output, re.MULTILINE)
        clashes = output.partition("Clashing CUDA libraries\n")[2].splitlines()
        for line in clashes:
            if line.startswith("  ") and line != "  none":
                lines.append(f"Clash: {failures.one_line(line)}")
        return Findings(lines, has_results=bool(passed or failed))


class Tests(Part):
    def arguments(self, folder: Path, seconds: float) -> list[str]:
        return [
            *("-m", "pytest", *self.selection, "--continue-on-collection-errors"),
            # The plugin prints each failure when it happens, so pytest need not do so at the end.
            *("-p", "gpu_check.recorder", f"--outcomes={folder / failures.OUTCOMES}"),
            *("-q", "--tb=short", "--no-summary"),
            *("-p", "gpu_check.watchdog", f"--watchdog-folder={folder}"),
            f"--watchdog-seconds={seconds / 2}",
            # xdist replaces each worker that the watchdog ends.
            *("--numprocesses=logical", "--maxprocesses=8", "--max-worker-restart=1000"),
        ]

    def findings(self, folder: Path, output: str) -> Findings:
        outcomes = failures.read(folder / failures.OUTCOMES)
        has_results = any(outcome.state in ("passed", "failed") for outcome in outcomes)
        return Findings(failures.summary(outcomes, self.settings), has_results)


class Benchmark(Part):
    def arguments(self, folder: Path, seconds: float) -> list[str]:
        return ["-m", "bench", "--out", str(folder), "--only", *self.selection]

    def findings(self, folder: Path, output: str) -> Findings:
        path = folder / "results.json"
        if not path.exists():
            return Findings([], has_results=False)
        results = json.loads(path.read_text())
        records = [*results["cases"], *results["checks"]]
        lines = [*results["notes"]]
        for record in records:
            lines.append(f"{record['name']}: {_figures(record)}")
            lines += [f"  {miss}" for miss in _misses(record)]
        lines += _failed_contenders(records)
        return Findings(lines, has_results=bool(records))


def _failed_contenders(records: list[dict[str, Any]]) -> list[str]:
    """Counts the cases in which each contender failed with each type of error, and quotes one."""
    groups = collections.defaultdict(list)
    for record in records:
        for note in record["notes"]:
            if contender_and_error := re.match(r".*?failed: \w+", note):
                groups[contender_and_error[0]].append(note)
    return [f"{len(notes)} x {failures.one_line(notes[0])}" for notes in groups.values()]


def _figures(record: dict[str, Any]) -> str:
    if "counts" in record:
        return "; ".join(f"{name} {count:.3g}" for name, count in record["counts"].items())
    times = record["times"].items()
    return "; ".join(f"{name} {1e3 * time['median']:.3g} ms" for name, time in times)


def _misses(record: dict[str, Any]) -> list[str]:
    if "counts" in record:
        bound = record["at_most"]
        over = [name for name, count in record["counts"].items() if count > bound]
        return [f"missed: {name} is over {bound:g}" for name in over]
    return [
        f"missed: {target['against']} over ours is {target['ratio']:.2f}, "
        f"not {target['at_least']:.3g}"
        for target in record["targets"]
        if target["met"] is False
    ]
