"""A pytest plugin that prints each failure and records each outcome when it happens.

Pytest's own tracebacks and reports come at the end of a run, which a time limit may never reach.
"""

import os
from pathlib import Path

import pytest

from gpu_check import failures
from gpu_check.failures import Outcome

Report = pytest.TestReport | pytest.CollectReport

pytest_plugins = ["gpu_check.optional_libraries"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the file that gets each test's outcome")


def pytest_configure(config: pytest.Config) -> None:
    # xdist's workers send their reports to the process that started them.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.option.outcomes))


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        failures.append(self._path, [Outcome(test, "not started") for test in ids])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        failures.append(self._path, [Outcome(nodeid, "running")])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report: Report) -> None:
        reason, place = _cause(report)
        outcome = Outcome(report.nodeid, report.outcome, failures.one_line(reason), place)
        failures.append(self._path, [outcome])
        if report.failed:
            # A kernel's assertion says what was wrong only there.
            errors = report.capstderr[-2000:]
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{errors}", flush=True)


def _cause(report: Report) -> tuple[str, str]:
    """Returns why a test did not pass, and the line that raised, where there is one."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: "), ""
    if crash := getattr(report.longrepr, "reprcrash", None):
        path = os.path.relpath(crash.path).rpartition("site-packages/")[2]
        return crash.message, f"{path}:{crash.lineno}"
    lines = str(report.longrepr or "").splitlines() or [""]
    # A traceback ends with its error. The watchdog's message starts with it.
    is_traceback = isinstance(report, pytest.CollectReport)
    return (lines[-1].removeprefix("E ") if is_traceback else lines[0]), ""
