"""Runs suites, each in a process of its own.

Large work leaves OpenMP teams and a fragmented heap behind. In one process, a suite's figures
would depend on the suites before it.
"""

import dataclasses
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from bench import allocator, machine, measure, report, translators
from bench.apart import Apart, seeded
from bench.case import DEVICE, OURS, Case, Check, Run, Unavailable
from bench.measure import Effort, Record
from bench.progress import Progress
from bench.suites import SUITES

# "cases" or "checks", and one more of them.
_Found = tuple[str, Record]


def run(
    names: list[str],
    quick: bool,
    effort: Effort,
    *,
    apart: bool,
    save: Callable[[Record], object] = lambda results: None,
) -> Record:
    """`save` gets the results so far whenever they grow, so that a killed run leaves them."""
    results: Record = machine.describe() | {"quick": quick, "rounds": effort.rounds}
    results |= {"cases": [], "checks": [], "notes": []}
    for position, name in enumerate(names):
        if missing := SUITES[name].missing():
            results["notes"].append(f"The {name} suite was skipped: it needs {missing}.")
            continue
        progress = Progress(position, len(names))
        for kind, record in (_apart if apart else _suite)(name, quick, effort, progress):
            results[kind].append(record)
            save(results)
    return results


def _apart(name: str, quick: bool, effort: Effort, progress: Progress) -> list[_Found]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_whole_suite, name, quick, effort, progress).result()
        except BrokenProcessPool:
            notes = ["its process died, perhaps for lack of memory"]
            died = {"name": f"The {name} suite", "counts": {}, "notes": notes, "failed": True}
            return [("checks", died)]


def _whole_suite(name: str, quick: bool, effort: Effort, progress: Progress) -> list[_Found]:
    return list(_suite(name, quick, effort, progress))


def _suite(name: str, quick: bool, effort: Effort, progress: Progress) -> Iterator[_Found]:
    cases: dict[str, Record] = {}
    for position, case in enumerate(seeded(SUITES[name].cases(quick))):
        show = partial(progress.show, case.name)
        show(0)
        if isinstance(case, Check):
            yield "checks", {"suite": name} | measure.count(case)
            continue
        placed = {n: partial(_set_up, name, position, case, n, quick) for n in case.contenders}
        record = {"suite": name} | measure.measure(
            dataclasses.replace(case, contenders=placed), effort, show
        )
        record["targets"] = [report.judge(target, record, cases) for target in case.targets]
        cases[case.name] = record
        yield "cases", record
    progress.close()


def _set_up(suite: str, position: int, case: Case, contender: str, quick: bool) -> Run:
    """Sets a contender up in this process, or else in its own with the allocator that it is due."""
    if contender in translators.ALL:
        if quick:
            raise Unavailable("it needs a process of its own, which a quick run does not start")
        translators.require(contender)
    elif quick or not case.is_apart or DEVICE.type != "cpu":
        return case.contenders[contender]()
    weighs = any(target.memory for target in case.targets)
    environment = {} if contender.startswith(OURS) else allocator.environment(saves_memory=weighs)
    return Apart(SUITES[suite].cases, position, contender, environment)
