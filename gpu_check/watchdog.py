"""A pytest plugin that ends a worker of xdist when its test hangs or breaks its CUDA context.

After a device assertion or a bad address, every later use of CUDA in that process fails. xdist
gives the remaining tests to a new worker, so only the test that is at fault fails.
"""

import faulthandler
import os
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_PYTEST_FRAME = re.compile(r'  File ".*/(_pytest|pluggy|xdist|execnet)/.*\n')


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--watchdog-seconds", type=float, help="how long one test may take")
    parser.addoption("--watchdog-folder", type=Path, help="where a worker says why it ended")


def _last_words(config: pytest.Config, worker: str) -> Path:
    return config.option.watchdog_folder / f"last-words-{worker}.txt"


def _context_error() -> str | None:
    """Waits for the test's kernels, whose faults would otherwise surface in a later test."""
    import torch  # Not before the tests' own set-up has run.

    try:
        # JAX shares this context, so its faults show here too.
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    path = _last_words(item.config, os.environ["PYTEST_XDIST_WORKER"])
    seconds = item.config.option.watchdog_seconds
    with path.open("w") as file:
        # These need no GIL, which a thread that is stuck in the driver may hold.
        faulthandler.enable(file)
        faulthandler.dump_traceback_later(seconds, exit=True, file=file)
        result = yield

        # Again, since pytest cancels the timer when a test fails.
        faulthandler.dump_traceback_later(seconds, exit=True, file=file)
        if error := _context_error():
            print(f"It left the CUDA context dead: {error}", file=file, flush=True)
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        faulthandler.enable()
    path.unlink()
    return result


def pytest_handlecrashitem(report: Any) -> None:
    """Replaces xdist's "worker crashed" with the cause and each thread's stack."""
    path = _last_words(report.node.config, report.node.gateway.id)
    words = path.read_text() if path.exists() else ""
    report.longrepr = f"Its process ended. {_PYTEST_FRAME.sub('', words)}"
