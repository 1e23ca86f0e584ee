"""Builds in place, then runs the tests and the benchmarks on a GPU. It needs no network.

Every part has a time limit, and adds to the same three files in the results folder: summary.txt,
output.log, and files.zip with the JUnit reports and the benchmarks' own files.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# With the probe and the build, one part then ends within nine minutes.
LIMIT_SECONDS = 450
ENVIRONMENT = os.environ | {
    # XLA would otherwise take most of the memory from torch and from the other test workers.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAXTORCH_PRIM_CUDA_GRAPHS": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}
TESTS = {
    "tests-core": [
        "tests",
        "--ignore=tests/kernels",
        "--ignore=tests/safety",
        "--ignore=tests/ecosystem",
    ],
    "tests-ecosystem": ["tests/ecosystem"],
    "tests-graphs": ["tests/cuda", "tests/primitive", "tests/safety/test_threads.py"],
    "tests-kernels": ["tests/kernels"],
    "tests-safety": ["tests/safety"],
}
# The other parts run without CUDA graphs, or choose for themselves.
SETTINGS = {"tests-graphs": {"JAXTORCH_PRIM_CUDA_GRAPHS": "1"}}
# The tests that import optional libraries, which a machine without a network may lack.
NEEDS = {
    "tests/ecosystem/test_diffrax_stiff_ode.py": ["diffrax"],
    "tests/ecosystem/test_equinox_layer.py": ["equinox"],
    "tests/ecosystem/test_equinox_module.py": ["cloudpickle", "equinox"],
    "tests/ecosystem/test_keops_kernel.py": ["pykeops"],
    "tests/ecosystem/test_nnx_layer.py": ["flax"],
    "tests/ecosystem/test_nnx_module.py": ["cloudpickle", "flax"],
    "tests/ecosystem/test_numpyro_nuts.py": ["numpyro"],
    "tests/ecosystem/test_orbax_checkpoints.py": ["flax", "orbax"],
    **{
        f"tests/libraries/test_{name}.py": [name]
        for name in ("diffusers", "e3nn", "gpytorch", "peft", "transformers")
    },
    "tests/test_docs.py::test_python_blocks_run_in_order[flax-equinox.md]": ["equinox", "flax"],
}
PROBE = """
import sys, jax, torch
if jax.default_backend() != "gpu" or not torch.cuda.is_available():
    sys.exit(f"JAX's backend is {jax.default_backend()}, and torch.cuda.is_available() is "
             f"{torch.cuda.is_available()}.")
print(f"{torch.cuda.get_device_name()}, Python {sys.version.split()[0]}, "
      f"jax {jax.__version__}, torch {torch.__version__}")
"""


def output_of(*arguments: str, failure: str) -> str:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{failure}\n{done.stdout}{done.stderr}".strip())
    return done.stdout.strip()


def select(requests: list[str]) -> list[str]:
    """Expands `all`, `tests` and `bench` to their parts."""
    listing = output_of("-m", "bench", "--list", failure="The benchmarks cannot be listed.")
    parts = [*TESTS, *(f"bench-{line.split()[0]}" for line in listing.splitlines())]
    chosen: list[str] = []
    for request in requests:
        matches = [part for part in parts if request in ("all", part, part.split("-")[0])]
        if not matches:
            sys.exit(f"There is no part {request!r}. Choose: all, tests, bench, {', '.join(parts)}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def left_out() -> dict[str, list[str]]:
    """The tests that cannot run here, and the libraries that each one lacks."""
    lacking = {
        test: [name for name in names if not importlib.util.find_spec(name)]
        for test, names in NEEDS.items()
    }
    return {test: names for test, names in lacking.items() if names}


def arguments_for(part: str, folder: str) -> list[str]:
    if part not in TESTS:
        return ["-m", "bench", "--only", part.removeprefix("bench-"), "--out", folder]
    options = ["-q", "-ra", "--tb=short", "--continue-on-collection-errors"]
    options += ["-m", "not pretrained and not packaging", f"--junitxml={folder}/junit.xml"]
    options += [f"--{'deselect' if '::' in test else 'ignore'}={test}" for test in left_out()]
    if importlib.util.find_spec("xdist"):
        options += ["-n", str(min(8, len(os.sched_getaffinity(0))))]
    return ["-m", "pytest", *options, *TESTS[part]]


def run(
    arguments: list[str], log: Path, limit: float, settings: dict[str, str] | None = None
) -> str:
    """Runs Python with its output on the screen and in the log. Returns the verdict."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=ENVIRONMENT | (settings or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )

    def relay() -> None:
        assert process.stdout
        with log.open("ab", buffering=0) as file:
            while chunk := os.read(process.stdout.fileno(), 65536):
                file.write(chunk)
                sys.stdout.buffer.write(chunk)
                sys.stdout.flush()

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        code = process.wait(limit)
        return f"FAILED with status {code}" if code else "passed"
    except subprocess.TimeoutExpired:
        return "STOPPED at the time limit"
    finally:
        # Workers that outlived their part would hold GPU memory and disturb the next timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(5)


def report(line: str, *files: Path) -> None:
    print(line, flush=True)
    for path in files:
        with path.open("a") as file:
            print(line, file=file)


def run_part(part: str, out: Path) -> bool:
    started, stamp = time.monotonic(), time.strftime("%Y%m%d-%H%M%S")
    report(f"\n=== {part}", out / "output.log")
    with tempfile.TemporaryDirectory() as folder:
        verdict = run(
            arguments_for(part, folder), out / "output.log", LIMIT_SECONDS, SETTINGS.get(part)
        )
        with zipfile.ZipFile(out / "files.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path(folder).rglob("*")):
                archive.write(path, Path(f"{part}-{stamp}", path.relative_to(folder)))
    report(f"{part}: {verdict} after {time.monotonic() - started:.0f} s", out / "summary.txt")
    return verdict == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["all"], help="all, tests, bench, or a part")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu-check")
    args = parser.parse_args()

    machine = output_of("-c", PROBE, failure="gpu-check needs a GPU that JAX and torch both see.")
    args.out.mkdir(parents=True, exist_ok=True)
    report(machine, args.out / "summary.txt")
    for test, names in left_out().items():
        report(f"Left out, for lack of {' and '.join(names)}: {test}", args.out / "summary.txt")
    output_of("setup.py", "build_ext", "--inplace", "--force", failure="The build failed.")
    failed = [part for part in select(args.parts) if not run_part(part, args.out)]
    print(f"\nThe results are in {args.out}.")
    if failed:
        sys.exit(f"These parts did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
