"""Which parts there are, in which order they run, and how long each may take."""

import sys
from collections.abc import Callable

from gpu_check import ROOT
from gpu_check.parts import Benchmark, Part, SelfCheck, Tests

HELP = "first-run, which is the default; all, tests or bench; or the names of parts"
_WITH_GRAPHS = {"JAXTORCH_PRIM_CUDA_GRAPHS": "1"}
_OFFLINE = ["-m", "not pretrained and not packaging"]


def files_with_gpu_tests() -> list[str]:
    """Read from their text, since collecting every test would cost each worker half a minute."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path.relative_to(ROOT)) for path in paths if "mark.gpu" in path.read_text()]


def first_run() -> list[Part]:
    """The parts that tell most in the least time. Each means little if an earlier one fails."""
    models = ["tests/cuda/test_training_step.py"]
    # Its cases with CUDA graphs are among the `gpu` tests.
    layers = ["tests/cuda/test_repeated_steps.py", "-m", "not gpu"]
    gpu_tests = [*files_with_gpu_tests(), "-m", "gpu"]
    return [
        SelfCheck("self-check", weight=1),
        Tests("training-step", [*models, *layers], weight=3),
        Tests("gpu-tests", gpu_tests, weight=3),
        Tests("graphs-training-step", models, weight=2, settings=_WITH_GRAPHS),
        Tests("graphs-gpu-tests", gpu_tests, weight=2, settings=_WITH_GRAPHS),
        *(
            # Inductor and torch.compile would take minutes.
            Benchmark(f"time-{suite}", [suite, "--no-compile"], weight=1)
            for suite in ("host", "transformer", "cuda-graphs", "layout")
        ),
    ]


def long_tests() -> list[Part]:
    """Every test that needs no network, with the GPU as JAX's device."""
    folders = ("ecosystem", "kernels", "safety")
    core = ["tests/", *(f"--ignore=tests/{folder}" for folder in folders)]
    graphs = ["tests/cuda", "tests/primitive", "tests/safety/test_threads.py"]
    return [
        Tests("tests-core", [*core, *_OFFLINE], weight=30),
        *(Tests(f"tests-{name}", [f"tests/{name}", *_OFFLINE], weight=6) for name in folders),
        Tests("tests-graphs", [*graphs, *_OFFLINE], weight=6, settings=_WITH_GRAPHS),
    ]


def choose(requests: list[str], benchmark_suites: Callable[[], list[str]]) -> list[Part]:
    """Returns the parts with these names, or in the groups with these names."""
    groups = {"first-run": first_run(), "tests": long_tests()}
    named = {part.name: [part] for group in groups.values() for part in group}
    # Listing the benchmarks imports JAX and torch, which a first run has no time to spare for.
    if not set(requests) <= {*groups, *named}:
        suites = benchmark_suites()
        groups["bench"] = [Benchmark(f"bench-{suite}", [suite], weight=3) for suite in suites]
        named |= {part.name: [part] for part in groups["bench"]}
        groups["all"] = [part for group in groups.values() for part in group]

    choices = groups | named
    chosen: dict[str, Part] = {}
    for request in requests:
        if request not in choices:
            sys.exit(f"There is no part {request!r}. Choose from: {', '.join(choices)}")
        chosen |= {part.name: part for part in choices[request]}
    return list(chosen.values())


def time_limits(parts: list[Part], seconds: float) -> list[float]:
    """Gives each part twice its share of the time.

    A slow part can then use what quick ones leave, and one that hangs cannot starve the rest.
    """
    total = sum(part.weight for part in parts)
    return [2 * seconds * part.weight / total for part in parts]
