"""`make conformance`. Exits with 1 if any answer is wrong or a crash, or if nothing was judged."""

import argparse
import functools
import itertools
import json
import multiprocessing
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tqdm import tqdm

from conformance import inductor, report
from conformance.checks import CHECKS
from conformance.judge import (
    ALL_BACKENDS,
    CRASHED,
    DTYPES,
    EXACT_DTYPES,
    WRONG,
    Task,
    Verdict,
    judge,
    run_in_worker,
)
from conformance.layouts import LAYOUTS, PLAIN
from conformance.subjects import entries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES + EXACT_DTYPES)
    parser.add_argument("--seed", type=int, help="takes another sample of each entry")
    parser.add_argument("--backends", nargs="+", default=ALL_BACKENDS, choices=ALL_BACKENDS)
    parser.add_argument("--checks", nargs="+", choices=CHECKS)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS)
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()))
    parser.add_argument("--out", type=Path, default=Path("results/conformance"))
    options = parser.parse_args()
    names = [name for name in entries() if re.search(options.only, name)]
    tasks = [*_tasks_by_entry(names, options), *_tasks_for_inductor(names, options)]
    options.out.mkdir(parents=True, exist_ok=True)
    verdicts: list[Verdict] = []
    with (
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
        (options.out / "verdicts.jsonl").open("w") as log,
    ):
        for found in tqdm(pool.map(run_in_worker, tasks), total=len(tasks), unit="task"):
            verdicts += found
            log.writelines(json.dumps(verdict) + "\n" for verdict in found)
            log.flush()
    (options.out / "problems.txt").write_text(report.problems(verdicts))
    (options.out / "table.md").write_text(report.table(verdicts) + "\n")
    print(f"{report.table(verdicts)}\n\nWhat is not right: {options.out / 'problems.txt'}")
    return int(not verdicts or any(verdict.outcome in (WRONG, CRASHED) for verdict in verdicts))


def _tasks_by_entry(names: Sequence[str], options: argparse.Namespace) -> Iterator[Task]:
    backends = [backend for backend in options.backends if backend != "inductor"]
    if not backends:
        return
    checks = options.checks or list(CHECKS)
    layouts, dtypes = options.layouts or LAYOUTS, options.dtypes or DTYPES
    for layout, dtype, name in itertools.product(layouts, dtypes, names):
        yield functools.partial(judge, name, dtype, backends, checks, options.seed, layout)


def _tasks_for_inductor(names: Sequence[str], options: argparse.Namespace) -> Iterator[Task]:
    """Compiling is slow, so it gets fewer checks, dtypes and layouts, unless some are named."""
    if "inductor" not in options.backends:
        return
    checks = options.checks or inductor.DEFAULT_CHECKS
    layouts, dtypes = options.layouts or [PLAIN], options.dtypes or ["float32"]
    for layout, dtype, check in itertools.product(layouts, dtypes, checks):
        for share in inductor.shares(names, check):
            yield functools.partial(inductor.judge, share, dtype, check, options.seed, layout)


if __name__ == "__main__":
    raise SystemExit(main())
