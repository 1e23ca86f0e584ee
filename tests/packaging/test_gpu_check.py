"""The parts of `make gpu-check` that need no GPU."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpu_check():
    spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "scripts" / "gpu_check.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_without_a_gpu_it_fails_clearly_and_writes_nothing(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "gpu_check.py", "--out", tmp_path / "out"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_parts_are_chosen_by_name_or_group(gpu_check):
    gpu_check.output_of = lambda *arguments, failure: "calls  One small operator\nvmap"
    assert gpu_check.select(["all"]) == [*gpu_check.TESTS, "bench-calls", "bench-vmap"]
    assert gpu_check.select(["bench-vmap", "bench"]) == ["bench-vmap", "bench-calls"]
    with pytest.raises(SystemExit, match=r"no part 'typo'.*tests-core.*bench-vmap"):
        gpu_check.select(["typo"])


def test_parts_share_three_files_whether_they_pass_fail_or_hang(gpu_check, tmp_path):
    programs = {
        "good": "import sys; open(sys.argv[1] + '/result.json', 'w'); print('measured')",
        "bad": "raise SystemExit(3)",
        "hung": "import time; time.sleep(600)",
    }
    gpu_check.arguments_for = lambda part, folder: ["-c", programs[part], folder]
    assert gpu_check.run_part("good", tmp_path)
    assert not gpu_check.run_part("bad", tmp_path)
    gpu_check.LIMIT_SECONDS = 0.1
    assert not gpu_check.run_part("hung", tmp_path)

    assert {path.name for path in tmp_path.iterdir()} == {"summary.txt", "output.log", "files.zip"}
    summary = (tmp_path / "summary.txt").read_text()
    for verdict in ("good: passed", "bad: FAILED with status 3", "hung: STOPPED"):
        assert verdict in summary
    assert "measured" in (tmp_path / "output.log").read_text()
    with zipfile.ZipFile(tmp_path / "files.zip") as archive:
        assert [Path(name).name for name in archive.namelist()] == ["result.json"]
