"""The benchmark harness: that it runs, refuses wrong results and judges targets properly."""

import importlib.util
import json
import sys

import pytest
import torch

from bench import measure, memory, report, runner
from bench.__main__ import main
from bench.case import INDUCTOR, OURS, PLAIN, Case, Target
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
