"""Runs Python in a child process, for a limited time."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpu_check import ROOT

SETTINGS = {
    # XLA would otherwise take most of the memory from torch and from the other test workers.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Each worker would otherwise start a thread for each core, and they spin while they wait.
    "OMP_NUM_THREADS": "1",
    "JAXTORCH_PRIM_CUDA_GRAPHS": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    # A segmentation fault then prints where Python was.
    "PYTHONFAULTHANDLER": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


class Ended(NamedTuple):
    # None if it was stopped at the time limit, and negative if a signal ended it.
    status: int | None
    output: str
    seconds: float


def run(
    arguments: list[str],
    seconds: float,
    settings: Mapping[str, str] | None = None,
    on_output: Callable[[str], None] | None = None,
) -> Ended:
    """Runs `python *arguments`, and hands each line of its output to `on_output` as it comes."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **SETTINGS, **(settings or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=0,
    )
    lines: list[str] = []

    def read() -> None:
        assert process.stdout
        for line in process.stdout:
            lines.append(line)
            if on_output:
                on_output(line)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    status: int | None
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        # Workers that outlived their part would hold GPU memory and disturb the next timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # Not for ever: a process that is stuck in the driver outlives even that signal.
        reader.join(5)
        process.poll()
    return Ended(status, "".join(lines), time.monotonic() - started)
