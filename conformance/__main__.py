"""`make conformance`. Exits with 1 if any answer is wrong or a crash, or if nothing was judged."""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tqdm import tqdm

from conformance import report
from conformance.checks import CHECKS
from conformance.judge import (
    ALL_BACKENDS,
    BACKENDS,
    CRASHED,
    DTYPES,
    EXACT_DTYPES,
    WRONG,
    Verdict,
    judge_in_worker,
)
from conformance.layouts import LAYOUTS
from conformance.subjects import entries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES + EXACT_DTYPES)
    parser.add_argument("--seed", type=int, help="takes another sample of each entry")
    parser.add_argument(
        "--backends",
        nargs="+",
        default=BACKENDS,
        choices=ALL_BACKENDS,
    )
    parser.add_argument("--checks", nargs="+", default=list(CHECKS), choices=CHECKS)
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, choices=LAYOUTS)
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()))
    parser.add_argument("--out", type=Path, default=Path("results/conformance"))
    options = parser.parse_args()
    names = [name for name in entries() if re.search(options.only, name)]
    cases = [
        (name, dtype, options.backends, options.checks, options.seed, layout)
        for layout in options.layouts
        for dtype in options.dtypes
        for name in names
    ]
    options.out.mkdir(parents=True, exist_ok=True)
    verdicts: list[Verdict] = []
    with (
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
        (options.out / "verdicts.jsonl").open("w") as log,
    ):
        for found in tqdm(pool.map(judge_in_worker, cases), total=len(cases), unit="entry"):
            verdicts += found
            log.writelines(json.dumps(verdict) + "\n" for verdict in found)
            log.flush()
    (options.out / "problems.txt").write_text(report.problems(verdicts))
    (options.out / "table.md").write_text(report.table(verdicts) + "\n")
    print(f"{report.table(verdicts)}\n\nWhat is not right: {options.out / 'problems.txt'}")
    return int(not verdicts or any(verdict.outcome in (WRONG, CRASHED) for verdict in verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
