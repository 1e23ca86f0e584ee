"""python -m bench --out DIR [--quick] [--no-compile] [--only SUITE ...] [--list]"""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
from functools import partial
from pathlib import Path

# Before JAX starts: torch needs its share of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from bench import measure, report, runner
from bench.measure import Record
from bench.suites import SUITES


def save(results: Record, folder: Path) -> None:
    # Renamed into place, so that a kill never leaves half a file.
    unfinished = folder / "results.json.part"
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(folder / "results.json")


def write(results: Record, folder: Path) -> str:
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        results["notes"].append("There is no plot: matplotlib is not installed.")
    table = report.markdown(results)
    save(results, folder)
    (folder / "results.md").write_text(
        f"{table}\n{report.missed_targets(results)}", encoding="utf-8"
    )
    if can_plot:
        from bench import plot

        plot.draw(results, folder)
    return table


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description="Times jaxtorch_prim and its peers on JAX's device."
    )
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIR")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out inductor and torch.compile"
    )
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES, metavar="SUITE")
    parser.add_argument("--list", action="store_true", help="name the suites and exit")
    options = parser.parse_args(arguments)
    if options.list:
        for name, suite in SUITES.items():
            print(f"{name:12} {suite.summary}{' (CUDA only)' if suite.needs_cuda else ''}")
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    names, quick = list(dict.fromkeys(options.only)), options.quick
    full = dataclasses.replace(measure.FULL, compiles=not options.no_compile)
    # A quick run spares the seconds that each process takes to start.
    apart = len(names) > 1 and not quick
    effort = measure.QUICK if quick else full
    results = runner.run(names, quick, effort, apart=apart, save=partial(save, folder=options.out))
    print(write(results, options.out))
    print(f"Written to {options.out}/\n")
    print(report.missed_targets(results), end="")
    return int(any(record["failed"] for record in [*results["cases"], *results["checks"]]))


if __name__ == "__main__":
    sys.exit(main())
