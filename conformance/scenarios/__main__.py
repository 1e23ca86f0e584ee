"""Plays generated scenarios. Shrinks and prints each that fails, and exits with 1 if one does."""

import argparse
import collections
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from conformance.scenarios.playing import run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many scenarios")
    parser.add_argument("--seed", type=int, default=0, help="the first scenario's seed")
    parser.add_argument("--jobs", type=int, default=min(8, multiprocessing.cpu_count()))
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.count)
    outcomes: collections.Counter[str] = collections.Counter()
    failures = 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for found, report in tqdm(pool.map(run, seeds), total=len(seeds), unit="scenario"):
            outcomes.update(found)
            failures += bool(report)
            tqdm.write(report, end="")
    print("Calls:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(not outcomes or failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
