"""A pytest plugin that skips whatever needs an optional library that this machine lacks.

A machine with no network has what it has. Everywhere else, a missing library stays a failure.
"""

import re
import tomllib
from collections.abc import Generator

import pytest

from gpu_check import ROOT, failures

Report = pytest.TestReport | pytest.CollectReport


def _optional_libraries() -> set[str]:
    """The first word of each requirement of an extra, which is the name that code imports."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    names = {re.split(r"\W", requirement)[0] for extra in extras for requirement in extra}
    return names - {project["name"]}


_MISSING = re.compile(rf"No module named '({'|'.join(_optional_libraries())})'")


def _skip_if_a_library_is_missing(report: Report) -> Report:
    # In the text, since the import may have failed in a process that the test started.
    if missing := _MISSING.search(report.longreprtext):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"{failures.LACKS}{missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Report, Report]:
    return _skip_if_a_library_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Report, Report]:
    return _skip_if_a_library_is_missing((yield))
