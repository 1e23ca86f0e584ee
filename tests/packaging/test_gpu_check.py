"""How `make gpu-check` treats parts that go wrong. These need no GPU, and no stand-in for one."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import time
import zipfile
from pathlib import Path

import jax
import pytest
import torch

from bench.__main__ import main
from bench.case import OURS, PLAIN, Case, Check, Target
from bench.suites import SUITES, Suite
from gpu_check import ROOT, failures, machine, plan
from gpu_check.__main__ import run_part, run_parts
from gpu_check.parts import Benchmark, Findings, Part, SelfCheck
from gpu_check.parts import Tests as Pytest
from gpu_check.results import Results
from jaxtorch_prim import diagnostics, make_primitive
from support import AT_ANY_TIME, normal

# A torch whose context a test can break, and a machine that lacks two libraries.
CONFTEST = """
    import sys, types

    def synchronize():
        if torch.is_dead:
            raise RuntimeError("CUDA error: device-side assert triggered")

    torch = sys.modules["torch"] = types.ModuleType("torch")
    torch.is_dead, torch.cuda = False, types.SimpleNamespace(synchronize=synchronize)

    class Lacking:
        def find_spec(self, name, *_):
            if name in ("expecttest", "torchao"):
                raise ModuleNotFoundError(f"No module named {name!r}")

    sys.meta_path.insert(0, Lacking())
"""


class Program(Part):
    def arguments(self, folder, seconds):
        return ["-c", *self.selection, str(folder)]

    def findings(self, folder, output):
        return Findings([], has_results="measured" in output)


def sample_tests(folder, **files):
    """Returns a part that runs these files in one worker."""
    for name, source in {"conftest": CONFTEST, **files}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    settings = {
        "PYTEST_XDIST_AUTO_NUM_WORKERS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin",
    }
    return Pytest("sample", [str(folder), f"--rootdir={folder}"], settings=settings)


def with_limit_on_each_test(part, seconds):
    arguments = part.arguments
    part.arguments = lambda folder, _: arguments(folder, 2 * seconds)
    return part


def run(part, folder, seconds=120):
    """Returns whether the part passed, the summary and the log."""
    passed = run_part(part, seconds, Results(folder / "out"))
    return passed, *((folder / "out" / name).read_text() for name in ("summary.txt", "output.log"))


def test_without_a_gpu_it_fails_clearly_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "gpu_check", "--out", tmp_path / "out"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_parts_are_chosen_by_name_or_group():
    def names(*requests):
        return [part.name for part in plan.choose(requests, lambda: ["call", "vmap"])]

    assert names("first-run")[:3] == ["self-check", "training-step", "gpu-tests"]
    assert names("all") == [*names("first-run", "tests"), "bench-call", "bench-vmap"]
    assert names("bench-vmap", "bench") == ["bench-vmap", "bench-call"]
    with pytest.raises(SystemExit, match=r"no part 'typo'.*tests-core.*bench-vmap"):
        names("typo")


def test_every_path_that_a_part_names_exists():
    options = [
        option for part in (*plan.first_run(), *plan.long_tests()) for option in part.selection
    ]
    paths = {option.removeprefix("--ignore=") for option in options if "tests/" in option}
    assert len(paths) > 10
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_parts_share_three_files_whether_they_pass_fail_crash_or_check_nothing(tmp_path):
    parts = [
        Program("good", ["import sys; open(sys.argv[1] + '/result.json', 'w'); print('measured')"]),
        Program("bad", ["raise SystemExit('no such library')"]),
        Program("crashing", ["import os; os.abort()"]),
        Program("idle", [""]),
    ]
    unfinished = run_parts(parts, time.monotonic() + 120, Results(tmp_path))
    assert unfinished == ["bad", "crashing", "idle"]

    assert {path.name for path in tmp_path.iterdir()} == {"summary.txt", "output.log", "files.zip"}
    summary = (tmp_path / "summary.txt").read_text()
    for line in "good: passed", "bad: FAILED", "no such library", "CRASHED with SIGABRT":
        assert line in summary
    assert "measured" in (tmp_path / "output.log").read_text()
    with zipfile.ZipFile(tmp_path / "files.zip") as archive:
        assert [Path(name).name for name in archive.namelist()] == ["result.json"]


def test_hanging_parts_leave_time_for_others_and_the_deadline_holds(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_check.__main__.SHORTEST_PART_SECONDS", 0.5)
    hung = Program("hung", ["import time; time.sleep(600)"])
    parts = [
        hung,
        Program("good", ["print('measured')"]),
        dataclasses.replace(hung, weight=2),
        hung,
    ]
    deadline = time.monotonic() + 5
    run_parts(parts, deadline, Results(tmp_path))
    assert time.monotonic() < deadline + 3
    date, *lines = filter(None, (tmp_path / "summary.txt").read_text().splitlines())
    assert date.startswith("=== 2")
    verdicts = [line.split()[1] for line in lines if not line.startswith(" ")]
    assert verdicts == ["STOPPED", "passed", "STOPPED", "NOT"]


def test_a_dead_context_a_crash_or_a_hang_spoils_no_later_test(tmp_path):
    source = """
        import ctypes, time, pytest, torch

        @pytest.fixture(autouse=True)
        def _use_the_gpu():
            torch.cuda.synchronize()

        def test_leaves_a_bad_kernel_behind(): torch.is_dead = True
        def test_after_that(): pass
        def test_crashes(): ctypes.string_at(0)
        def test_after_the_crash(): pass
        def test_hangs(): time.sleep(600)
        def test_after_the_hang(): pass
    """
    part = with_limit_on_each_test(sample_tests(tmp_path, test_sample=source), 3)
    passed, summary, log = run(part, tmp_path)
    assert not passed and "3 passed, 3 failed" in summary
    for cause in "context dead: CUDA error: device-side assert", "Segmentation fault", "Timeout":
        assert cause in summary
    assert "python3 -m pytest test_sample.py::test_leaves_a_bad_kernel_behind" in summary
    assert "in test_crashes" in log and "in test_hangs" in log


def test_a_part_that_is_killed_has_already_reported_its_failures(tmp_path):
    source = """
        import os, pathlib, signal, time, pytest

        @pytest.mark.parametrize("size", [3, 40])
        def test_raises(size): raise ValueError(f"a size of {size}")
        def test_passes(): pass
        def test_is_killed():
            outcomes = pathlib.Path(folder, "outcomes.jsonl")
            while 'test_is_killed", "running' not in outcomes.read_text():
                time.sleep(0.05)
            os.killpg(0, signal.SIGKILL)
        def test_comes_too_late(): pass

        @pytest.fixture(autouse=True)
        def _find_the_folder(request):
            globals()["folder"] = request.config.option.watchdog_folder
    """
    passed, summary, log = run(sample_tests(tmp_path, test_sample=source), tmp_path)
    assert not passed and "1 not started, 1 running, 1 passed, 2 failed" in summary
    assert "Was running at the end: test_sample.py::test_is_killed" in summary
    assert "2 x ValueError: a size of 3 (at " in summary
    assert "E   ValueError: a size of 40" in log


def test_what_needs_a_missing_optional_library_is_left_out_and_listed(tmp_path):
    part = sample_tests(
        tmp_path,
        test_at_import="import torchao.quantization",
        test_later="def test_imports(): import expecttest\ndef test_passes(): pass",
    )
    passed, summary, _ = run(part, tmp_path)
    assert passed and "1 passed, 2 skipped" in summary
    assert "Left out, since it needs torchao: test_at_import.py" in summary
    assert "Left out, since it needs expecttest: test_later.py" in summary

    (tmp_path / "test_typo.py").write_text("import a_module_of_ours_that_has_moved")
    passed, summary, _ = run(part, tmp_path)
    assert not passed and "1 x ModuleNotFoundError: No module named 'a_module_of" in summary


def test_the_cause_of_an_error_in_a_compiled_call_fits_on_its_line():
    def fails(x):
        raise LookupError("the real cause")

    f = make_primitive(fails, backend="eager", out_shapes=lambda x: x)
    with pytest.raises(AT_ANY_TIME, match="Traceback") as caught:
        jax.jit(f)(normal(2)).block_until_ready()
    assert "failed: LookupError: the real cause" in failures.one_line(str(caught.value))


def test_a_line_that_a_kill_cut_short_is_ignored(tmp_path):
    path, outcome = tmp_path / "outcomes", failures.Outcome("test_a", "passed")
    failures.append(path, [outcome])
    path.write_text(path.read_text() + '["test_b", "pas')
    assert failures.read(path) == [outcome]


def test_the_self_check_s_failures_reach_the_summary(tmp_path, monkeypatch, capsys):
    def fails():
        raise ValueError("first line\n\nsecond line")

    monkeypatch.setattr(diagnostics, "CHECKS", {"sound": lambda: None, "broken": fails})
    diagnostics.report()
    findings = SelfCheck("self-check").findings(tmp_path, capsys.readouterr().out)
    assert findings.lines[:2] == [
        "1 passed, 1 failed",
        "broken: ValueError: first line second line",
    ]


def test_a_benchmark_s_times_misses_and_failures_reach_the_summary(tmp_path, monkeypatch):
    def returning(value):
        return lambda: lambda: torch.tensor(value)

    ways = {PLAIN: returning(1.0), OURS: returning(1.0), "a peer": returning(2.0)}
    cases = [Case("work", ways, targets=(Target(PLAIN, 1e9),)), Check("host", lambda: {"waits": 2})]
    monkeypatch.setitem(SUITES, "call", Suite("", lambda quick: iter(cases)))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    part = Benchmark("time", ["call", "--quick"])
    main(part.arguments(tmp_path, 60)[2:])
    no_plot, times, miss, counts, excess, failure = part.findings(tmp_path, "").lines
    assert "no plot" in no_plot
    assert times.startswith(f"work: {PLAIN} ") and f"ms; {OURS} " in times
    assert f"missed: {PLAIN} over ours is" in miss
    assert counts == "host: waits 2" and "missed: waits is over 0" in excess
    assert failure.startswith("1 x a peer failed: AssertionError")


def test_the_handler_is_built_again_only_when_it_or_its_sources_change(tmp_path, monkeypatch):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "setup.py").write_text("open('built.so', 'w'); open('builds', 'a').write('x')")
    monkeypatch.setattr("gpu_check.processes.ROOT", tmp_path)
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "_EXTENSION", tmp_path / "built.so")
    monkeypatch.setattr(machine, "_LAST_BUILD", tmp_path / "build" / "digest")

    def builds_so_far():
        machine.build(time.monotonic() + 60)
        return len((tmp_path / "builds").read_text())

    assert builds_so_far() == builds_so_far() == 1
    (tmp_path / "cuda" / "handler.cc").write_text("changed")
    assert builds_so_far() == builds_so_far() == 2
    (tmp_path / "built.so").unlink()
    assert builds_so_far() == 3
