"""Runs suites, each in a process of its own.

Large work leaves OpenMP teams and a fragmented heap behind, and importing torchax changes torch.
In one process, a suite's figures would depend on the suites before it.
"""

import dataclasses
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import torch

from bench import machine, measure, report
from bench.apart import Apart
from bench.case import DEVICE, Check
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
    torch.manual_seed(0)
    for position, case in enumerate(SUITES[name].cases(quick)):
        show = partial(progress.show, case.name)
        show(0)
        if isinstance(case, Check):
            yield "checks", {"suite": name} | measure.count(case)
            continue
        if case.is_apart and not quick and DEVICE.type == "cpu":
            apart = {n: partial(Apart, SUITES[name].cases, position, n) for n in case.contenders}
            case = dataclasses.replace(case, contenders=apart)
        record = {"suite": name} | measure.measure(case, effort, show)
        record["targets"] = [report.judge(target, record, cases) for target in case.targets]
        cases[case.name] = record
        yield "cases", record
    progress.close()
