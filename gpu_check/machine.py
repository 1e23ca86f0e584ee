"""What comes before the first part: finding the GPU, and building the handler."""

import hashlib
import sys
import time

from gpu_check import ROOT, processes

_EXTENSION = ROOT / "jaxtorch_prim" / "_native.abi3.so"
_LAST_BUILD = ROOT / "build" / "gpu-check-digest"

_PROBE = """
import platform, sys
import jax, torch

backend, has_cuda = jax.default_backend(), torch.cuda.is_available()
if backend != "gpu" or not has_cuda:
    sys.exit(f"JAX's backend is {backend}, and torch.cuda.is_available() is {has_cuda}.")
print(f"Found {torch.cuda.get_device_name()}; Python {platform.python_version()}, "
      f"jax {jax.__version__}, torch {torch.__version__}")
"""


def _output_of(arguments: list[str], deadline: float, failure: str) -> list[str]:
    """Returns the lines that Python prints. If it fails, no part can run, so this exits."""
    ended = processes.run(arguments, deadline - time.monotonic())
    if ended.status is None:
        sys.exit(f"{ended.output}The time ran out in: python {' '.join(arguments)}")
    if ended.status:
        sys.exit(f"{ended.output}{failure}")
    return ended.output.splitlines()


def describe(deadline: float) -> str:
    """Returns the GPU's name and the main versions."""
    failure = "gpu-check needs a GPU that JAX and torch both see."
    lines = _output_of(["-c", _PROBE], deadline, failure)
    # Among whatever the frameworks log as they start.
    return next(line.removeprefix("Found ") for line in lines if line.startswith("Found "))


def _digest() -> str:
    """Of the handler and its sources. Times of change do not survive a copy to another machine."""
    digest = hashlib.sha256()
    for path in [ROOT / "setup.py", *sorted((ROOT / "cuda").iterdir()), _EXTENSION]:
        if path.is_file():
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def build(deadline: float) -> None:
    """Compiles the handler in place, unless an earlier command did so from the same sources."""
    if _LAST_BUILD.exists() and _LAST_BUILD.read_text() == _digest():
        return
    print("Building the handler.", flush=True)
    _output_of(["setup.py", "build_ext", "--inplace", "--force"], deadline, "The build failed.")
    _LAST_BUILD.parent.mkdir(exist_ok=True)
    _LAST_BUILD.write_text(_digest())


def benchmark_suites(deadline: float) -> list[str]:
    program = "from bench.suites import SUITES; print('Suites', *SUITES)"
    lines = _output_of(["-c", program], deadline, "The benchmarks cannot be listed.")
    return next(line.split()[1:] for line in lines if line.startswith("Suites "))
