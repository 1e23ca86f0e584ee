"""The suites that `make test` leaves to `make test-all`, and the sources that each one guards.

CI runs a suite when those sources, its tests or an installed version differ from when it last
passed. `record FOLDER` notes that they all pass now, and `changed FOLDER` prints those to run.
"""

import hashlib
import importlib.metadata
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _within(*folders):
    return [f"jaxtorch_prim/{folder}" for folder in folders]


# Name: (its tests, the sources whose change calls for it).
SUITES = {
    "bench": (["tests/test_bench.py"], ["bench"]),
    "conformance": (
        ["tests/test_conformance.py"],
        ["conformance", *_within("ir", "tracing", "passes", "autograd", "backends/stablehlo")],
    ),
    # Only `make test-cuda` runs this one.
    "cuda": (
        ["tests/stand_in"],
        [
            *("cuda", "kernels", "README.md"),
            *_within("_compat", "interop", "ir", "tracing", "passes", "autograd", "runtime"),
            *_within("backends", "frontend", "programs"),
        ],
    ),
    "inductor": (
        ["tests/backends/inductor"],
        [*_within("backends/inductor", "backends/replay", "passes", "_compat"), "cuda"],
    ),
    "install": (
        ["tests/packaging/test_install.py"],
        ["pyproject.toml", "setup.py", "MANIFEST.in", "Makefile", "cuda"],
    ),
    "kernels": (["tests/kernels"], ["kernels", *_within("ir/device_draws.py", "ir/kinds.py")]),
    "large": (
        [
            "tests/api/test_scan_layers.py",
            "tests/backends/stablehlo/test_xla_control_flow.py",
            "tests/backends/stablehlo/test_xla_symbolic.py",
            "tests/interop/test_jax_inside.py",
        ],
        _within("api", "frontend", "interop", "tracing", "passes", "backends"),
    ),
    "libraries": (["tests/libraries"], _within("frontend", "snapshot", "tracing")),
    "models": (
        ["tests/models", "tests/ecosystem/test_keops_kernel.py"],
        ["examples", *_within("api", "frontend", "backends/stablehlo")],
    ),
    "processes": (
        ["tests/primitive/sharding/test_many_processes.py", "tests/safety/test_soak_scripts.py"],
        [*_within("primitive", "runtime", "_compat"), "cuda"],
    ),
}


def suite_of(test_file):
    """Returns the name of the long suite that has this file, or None."""
    for name, (tests, _) in SUITES.items():
        if any(test_file.is_relative_to(ROOT / path) for path in tests):
            return name
    return None


def digest(name):
    tests, sources = SUITES[name]
    state = hashlib.sha256(sys.version.encode())
    installed = sorted(f"{d.name}=={d.version}" for d in importlib.metadata.distributions())
    state.update(repr(installed).encode())
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for path in [*tests, *sources]:
        files = subprocess.check_output([*command, "--error-unmatch", path], cwd=ROOT, text=True)
        for file in sorted(filter(None, files.split("\0"))):
            state.update(file.encode() + (ROOT / file).read_bytes())
    return state.hexdigest()


def changed(folder):
    return [name for name in SUITES if not (folder / f"{name}-{digest(name)}").exists()]


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in SUITES:
        (folder / f"{name}-{digest(name)}").touch()


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record(Path(sys.argv[2]))
    else:
        print(",".join(changed(Path(sys.argv[2]))) or "none")
