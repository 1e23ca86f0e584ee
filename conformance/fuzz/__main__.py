"""`make fuzz`. Shrinks and prints each program that fails, and exits with 1 if there is one."""

import argparse
import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tqdm import tqdm

from conformance import report
from conformance.fuzz.programs import FIRST_SELECTING_SEED
from conformance.fuzz.worker import run
from conformance.judge import ALL_BACKENDS, Verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="how many programs")
    parser.add_argument(
        "--selecting", type=int, default=1000, help="how many more, whose sizes depend on values"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument(
        "--backends", nargs="+", default=["auto", "eager", "xla"], choices=ALL_BACKENDS
    )
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()))
    parser.add_argument("--out", type=Path, default=Path("results/fuzz"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    selecting = FIRST_SELECTING_SEED + options.seed
    seeds = [*range(options.seed, options.seed + options.count)]
    seeds += range(selecting, selecting + options.selecting)
    verdicts: list[Verdict] = []
    failures = 0
    with (
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
        (options.out / "verdicts.jsonl").open("w") as log,
    ):
        results = pool.map(functools.partial(run, options.backends), seeds)
        for found, text in tqdm(results, total=len(seeds), unit="program"):
            verdicts += found
            log.writelines(json.dumps(verdict) + "\n" for verdict in found)
            failures += bool(text)
            tqdm.write(text, end="")
            sys.stdout.flush()
    (options.out / "problems.txt").write_text(report.problems(verdicts))
    print(f"{report.table(verdicts)}\n\nWhat is not right: {options.out / 'problems.txt'}")
    return int(not verdicts or failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
