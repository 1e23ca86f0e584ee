"""`make gpu-check`, from start to end, on the stand-in driver.

No kernel runs there, so most of its tests fail on their values. What can be checked is that each
part reaches those values, and that nothing else is in the way.
"""

import json
import re
import subprocess
import sys
import zipfile

import pytest

from gpu_check import ROOT, failures, plan

RESULTS = ROOT / "results" / "rehearsal"
# Wrong values can cause many errors, but none of these.
NOT_FROM_VALUES = re.compile(
    "Its process ended|"
    "(Attribute|Compilation|Import|ModuleNotFound|Name|Tracing|Type|UnsupportedCode)Error"
)


@pytest.fixture(scope="module")
def folder():
    for earlier in RESULTS.glob("*"):
        earlier.unlink()
    # It has the same work as on a GPU machine, and may have far fewer cores.
    command = [sys.executable, "-m", "gpu_check", "--out", RESULTS, "--minutes", "20"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout
    print("\n", output.partition("=== Summary")[2])
    return RESULTS


@pytest.fixture(scope="module")
def summary(folder):
    return (folder / "summary.txt").read_text()


def file_of(part, name, folder):
    with zipfile.ZipFile(folder / "files.zip") as archive:
        (path,) = (p for p in archive.namelist() if re.fullmatch(rf"{part}-[\d-]+/{name}", p))
        return archive.read(path).decode()


def outcomes_of(part, folder, tmp_path):
    path = tmp_path / failures.OUTCOMES
    path.write_text(file_of(part, failures.OUTCOMES, folder))
    return failures.read(path)


def test_every_part_runs_to_its_end_in_order(summary):
    ended = re.findall(r"^(\S+): (?:passed|FAILED) after", summary, re.MULTILINE)
    assert ended == [part.name for part in plan.first_run()]
    assert "It gave no result" not in summary


def test_the_summary_is_short_and_says_that_it_is_a_rehearsal(summary):
    assert "A REHEARSAL" in summary.splitlines()[2]
    # Even with nearly everything failing. A remote shell may show only the end of the output.
    assert len(summary) < 12_000


def test_the_self_check_reaches_its_values_and_triton_works(summary):
    section = summary.split("\n\n")[1]
    assert set(re.findall(r"\w+Error", section)) == {"AssertionError"}
    assert "layout kernels: Triton" in section


@pytest.mark.parametrize("part", ["training-step", "graphs-training-step"])
def test_the_real_models_reach_their_values_and_do_not_pass_on_garbage(part, folder, tmp_path):
    steps = [o for o in outcomes_of(part, folder, tmp_path) if "test_training_step" in o.test]
    assert len(steps) == 4
    stopped = [step for step in steps if not failures.is_failed_assertion(step)]
    # GPT-2 makes its positions and masks with kernels. Here they hold whatever the memory held,
    # so two recordings can differ in them, and the gradient is then rightly refused.
    refusal = re.compile("(StaleTrace|Derivative)Error: .* computes something else")
    assert not [s for s in stopped if not ("gpt_2" in s.test and refusal.search(s.reason))]


@pytest.mark.parametrize("part", ["training-step", "gpu-tests", "graphs-gpu-tests"])
def test_every_test_runs_and_only_values_stop_it(part, folder, tmp_path):
    outcomes = outcomes_of(part, folder, tmp_path)
    assert len(outcomes) > 10
    assert not [outcome for outcome in outcomes if outcome.state not in ("passed", "failed")]
    assert not [outcome for outcome in outcomes if NOT_FROM_VALUES.search(outcome.reason)]


@pytest.mark.parametrize("suite", ["host", "transformer", "cuda-graphs", "layout"])
def test_each_benchmark_times_something_and_only_values_stop_it(suite, folder):
    results = json.loads(file_of(f"time-{suite}", "results.json", folder))
    records = [*results["cases"], *results["checks"]]
    assert records and all(record.get("times") or record.get("counts") for record in records)
    notes = [note for record in records for note in record["notes"]]
    assert not [note for note in notes if NOT_FROM_VALUES.search(note)]
