"""The benchmark harness: that it runs, refuses wrong results and judges targets properly."""

import importlib.util
import json
import os
import resource
import sys

import jax
import pytest
import torch

from bench import measure, memory, report, runner, translators
from bench.__main__ import main
from bench.apart import seeded
from bench.case import INDUCTOR, OURS, PLAIN, Case, Check, Target
from bench.suites import SUITES, Suite, layout, profile
from support import DEVICE

EFFORT = measure.Effort(rounds=3, sample_seconds=1e-9)


def returning(value, log=None, name=None):
    def run():
        if log is not None:
            log.append(name)
        return torch.tensor(value, device=DEVICE)

    return lambda: run


def measured(case):
    return measure.measure(case, EFFORT, lambda share: None)


def test_a_quick_run_without_torch2jax_writes_a_table_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wrap_torch2jax", None)
    status = main(["--quick", "--out", str(tmp_path)])
    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert status == 0, table
    assert "failed" not in table
    assert "torch2jax skipped" in table
    assert "not measured" in table

    results = json.loads((tmp_path / "results.json").read_text())
    assert torch.__version__.startswith(results["versions"]["torch"])
    assert results["hardware"]["device"] == DEVICE.type
    assert {record["suite"] for record in (*results["cases"], *results["checks"])} >= {
        name for name, suite in SUITES.items() if not suite.missing()
    }
    for case in results["cases"]:
        assert (case["point"] or [case["name"]])[0] in table
        assert OURS in case["times"]
        for time in case["times"].values():
            assert 0 < time["quartiles"][0] <= time["median"] <= time["quartiles"][1]
    if importlib.util.find_spec("matplotlib"):
        for plot in ("results.png", "curves.png"):
            assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")
    else:
        assert "no plot" in table


@pytest.mark.parametrize("name, status", [(OURS, 1), ("a peer", 0)])
@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, float("nan")], [[1.0, 2.0]]])
def test_a_wrong_result_is_never_timed(tmp_path, monkeypatch, name, status, wrong):
    case = Case("work", {PLAIN: returning([1.0, 2.0]), name: returning(wrong)})
    monkeypatch.setitem(SUITES, "call", Suite("", lambda quick: iter([case])))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["--quick", "--only", "call", "--out", str(tmp_path)]) == status
    (record,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert list(record["times"]) == [PLAIN]
    assert f"work: {name} failed" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_an_interrupted_run_leaves_the_cases_that_it_finished(tmp_path, monkeypatch):
    def cases(quick):
        yield Case("finished", {OURS: returning(1.0)})
        raise KeyboardInterrupt

    monkeypatch.setitem(SUITES, "call", Suite("", cases))
    with pytest.raises(KeyboardInterrupt):
        main(["--quick", "--only", "call", "--out", str(tmp_path)])
    (record,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert record["name"] == "finished" and OURS in record["times"]


def test_a_suite_s_own_process_inherits_nothing(monkeypatch):
    monkeypatch.setitem(SUITES, "unjitted", Suite("", lambda quick: iter([])))
    assert not runner.run(["unjitted"], True, measure.QUICK, apart=False)["cases"]
    cases = runner.run(["unjitted"], True, measure.QUICK, apart=True)["cases"]
    assert cases and all(OURS in case["times"] and not case["failed"] for case in cases)


def refaulting_cases(quick):
    """A contender fails unless it has the allocator that it is due."""

    def step(is_tuned):
        assert ("mmap_max" in os.environ.get("GLIBC_TUNABLES", "")) == is_tuned
        faults = []
        for _ in range(12):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            bytes(1).ljust(40 << 20)
            faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
        assert (min(faults) == 0) == is_tuned, faults
        return torch.ones(1)

    def refuses():
        jax.jit(bool)(1.0)  # JAX's errors cannot be unpickled.

    contenders = {PLAIN: lambda: lambda: step(True), OURS: lambda: lambda: step(False)}
    yield Case("work", contenders | {"a peer": refuses}, is_apart=True)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU the contenders share a process")
def test_only_the_other_contenders_get_a_malloc_that_keeps_its_pages(monkeypatch):
    monkeypatch.setitem(SUITES, "call", Suite("", refaulting_cases))
    (record,) = runner.run(["call"], False, EFFORT, apart=False)["cases"]
    assert list(record["times"]) == [PLAIN, OURS], record["notes"]
    (note,) = record["notes"]
    assert note.startswith("a peer failed: TracerBoolConversionError: Attempted")
    assert "GLIBC_TUNABLES" not in os.environ


def test_a_case_is_the_same_whatever_the_contenders_before_it_drew():
    def cases():
        return seeded(Check(str(torch.rand(1).item()), dict) for _ in range(3))

    names = [case.name for case in cases()]
    assert [(case.name, torch.rand(1))[0] for case in cases()] == names
    assert len(set(names)) == 3


def test_a_translator_that_does_not_import_is_a_note_with_the_reason(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise AttributeError('no such operator')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    names = "broken_peer", "absent_peer"
    monkeypatch.setattr(translators, "ALL", dict.fromkeys(names))
    case = Case("work", dict.fromkeys([OURS, *names], returning(1.0)))
    monkeypatch.setitem(SUITES, "call", Suite("", lambda quick: iter([case])))
    (record,) = runner.run(["call"], False, EFFORT, apart=False)["cases"]
    broken, absent = record["notes"]
    assert "AttributeError: no such operator" in broken and "not installed" in absent
    assert list(record["times"]) == [OURS] and not record["failed"]


def test_a_run_ends_by_naming_the_missed_targets(tmp_path, monkeypatch, capsys):
    targets = Target(PLAIN, 1e-9), Target(PLAIN, 1e9), Target("absent", 1)
    case = Case("work", {PLAIN: returning(1.0), OURS: returning(1.0)}, targets=targets)
    check = Check("copies", lambda: {"few": 1, "many": 3}, at_most=2)
    monkeypatch.setitem(SUITES, "call", Suite("", lambda quick: iter([case, check])))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["--quick", "--only", "call", "--out", str(tmp_path)]) == 0
    count, first, second = capsys.readouterr().out.splitlines()[-3:]
    assert count == "Missed targets: 2 of 4 measured; 1 not measured."
    assert first.startswith("- work: plain PyTorch ÷ graph is ") and first.endswith("≥ 1e+09")
    assert second == "- copies: many is 3, and should be ≤ 2"


def test_every_round_runs_every_contender():
    log = []
    measured(Case("work", {name: returning(1.0, log, name) for name in "abc"}))
    warm_ups, timed = log[-18::2], log[-17::2]
    assert warm_ups == timed
    rounds = [timed[start:][:3] for start in (0, 3, 6)]
    assert all(sorted(names) == ["a", "b", "c"] for names in rounds)
    assert len({tuple(names) for names in rounds}) > 1


def test_a_target_compares_their_median_with_ours():
    record = {"times": {OURS: {"median": 2.0}, "peer": {"median": 8.0}}}
    earlier = {"small": {"times": {OURS: {"median": 0.5}}}}
    targets = Target("peer", 4), Target("peer", 4.1), Target("absent", 1), Target(OURS, 1, "small")
    verdicts = [report.judge(target, record, earlier) for target in targets]
    assert [(verdict["ratio"], verdict["met"]) for verdict in verdicts] == [
        (4, True),
        (4, False),
        (None, None),
        (0.25, False),
    ]


def test_a_target_can_allow_slack_or_bound_memory():
    times = {INDUCTOR: {"median": 4.0}, "peer": {"median": 3.0}}
    record = {"times": times, "memory": {INDUCTOR: 10, "peer": 5}}
    targets = Target("peer", 1, of=INDUCTOR, slack=1), Target("peer", 1, of=INDUCTOR, memory=True)
    assert [report.judge(target, record, {})["ratio"] for target in targets] == [1, 0.5]


def test_peak_memory_counts_what_a_run_frees_again():
    size = 64 << 20
    peak = memory.peak(lambda: torch.ones(size, dtype=torch.uint8, device=DEVICE).max())
    assert 0.9 * size < peak < 1.5 * size


def test_the_layout_cases_can_be_set_up_on_any_device():
    for case in layout.cases(quick=True):
        results = [build()() for build in case.contenders.values()]
        assert results[0][0].any()
        torch.testing.assert_close(results[1:], results[:1] * len(results[1:]), rtol=0, atol=0)
        assert all(target.contender in case.contenders for target in case.targets)


def test_the_profile_check_counts_only_what_grows_with_the_calls():
    few = ["kernel", "cudaDeviceSynchronize", "Memcpy DtoD (Device -> Device)"]
    many = few + ["kernel", "Memcpy DtoH (Device -> Pageable)"] * profile.CALLS
    assert profile.added_events(few, many) == {
        "host copies": profile.CALLS,
        "device synchronisations": 0,
        "stream synchronisations": 0,
    }
    with pytest.raises(RuntimeError, match="no work on the device"):
        profile.added_events([], [])


def test_the_suites_are_listed_and_an_unknown_one_is_refused(capsys):
    assert main(["--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SUITES)
    with pytest.raises(SystemExit):
        main(["--only", "nothing"])
