"""Builds in place, then tests and times the package on a GPU. It needs no network."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import ROOT, machine, plan, processes
from gpu_check.parts import Part
from gpu_check.results import Results

# Kept back from the last part, to stop its processes and write its results.
CLOSING_SECONDS = 10
# JAX and torch would not even have started.
SHORTEST_PART_SECONDS = 5


def run_part(part: Part, seconds: float, results: Results) -> bool:
    """Runs one part for at most so long, and records what it found. True if it passed."""
    results.announce(f"\n=== {part.name}, for at most {seconds:.0f} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ended = processes.run(part.arguments(folder, seconds), seconds, part.settings, results.log)
        findings = part.findings(folder, ended.output)
        results.keep_files(part.name, folder)

    passed = ended.status == 0 and findings.has_results
    if passed:
        verdict = "passed"
    elif ended.status is None:
        verdict = "STOPPED at its time limit"
    elif ended.status < 0:
        verdict = f"CRASHED with {signal.Signals(-ended.status).name}"
    else:
        verdict = "FAILED"
    lines = findings.lines
    if not passed and not findings.has_results:
        lines = [*lines, "It gave no result. Its output ends:", *ended.output.splitlines()[-5:]]
    results.summarise(f"\n{part.name}: {verdict} after {ended.seconds:.0f} s")
    for line in lines:
        results.summarise(f"  {line}")
    return passed


def run_parts(parts: list[Part], deadline: float, results: Results) -> list[str]:
    """Runs the parts in order until the deadline. Returns the names of those that did not pass."""
    limits = plan.time_limits(parts, deadline - time.monotonic())
    unfinished = []
    for part, limit in zip(parts, limits, strict=True):
        seconds = min(limit, deadline - time.monotonic())
        if seconds < SHORTEST_PART_SECONDS:
            results.summarise(f"\n{part.name}: NOT RUN, since no time was left")
            unfinished.append(part.name)
        elif not run_part(part, seconds, results):
            unfinished.append(part.name)
    return unfinished


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["first-run"], help=plan.HELP)
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu-check")
    parser.add_argument("--minutes", type=float, default=9, help="the limit on the whole command")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes - CLOSING_SECONDS
    # Left to its default, the signal would end this process and leave a part's on the GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    description = machine.describe(deadline)
    machine.build(deadline)
    parts = plan.choose(options.parts, lambda: machine.benchmark_suites(deadline))

    results = Results(options.out)
    results.summarise(f"gpu-check on {description}")
    if "STAND_IN_DEVICES" in os.environ:
        results.summarise(
            "A REHEARSAL: no kernel runs, so values are wrong and no time is a GPU's."
        )
    unfinished = run_parts(parts, deadline, results)
    if unfinished:
        again = " ".join(unfinished)
        results.summarise(f"\nTo repeat what did not pass: python3 -m gpu_check {again}")
    else:
        results.summarise("\nEvery part passed.")
    results.print_summary()
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
