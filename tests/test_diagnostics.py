"""`python -m jaxtorch_prim`."""

import os
import runpy
import subprocess
import sys

import jax
import pytest
import torch

from jaxtorch_prim import diagnostics


def test_the_command_reports_versions_and_devices_and_passes():
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "jaxtorch_prim"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (
        f"jax {jax.__version__}",
        f"torch {torch.__version__}",
        jax.devices()[0].device_kind,
        "XLA_PYTHON_CLIENT_PREALLOCATE=false",
        "Clashing CUDA libraries",
    ):
        assert expected in done.stdout
    assert done.stdout.count("  ok  ") == len(diagnostics.CHECKS)


def test_a_failed_check_is_named_and_the_rest_still_run(monkeypatch, capsys):
    def broken():
        raise RuntimeError("no driver")

    monkeypatch.setattr(diagnostics, "CHECKS", {"first": broken, "second": lambda: None})
    monkeypatch.setattr(jax, "local_devices", broken)
    monkeypatch.setattr(sys, "argv", ["jaxtorch_prim"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("jaxtorch_prim", run_name="__main__")
    assert stopped.value.code == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "RuntimeError: no driver Settings" in output
    assert "FAILED first RuntimeError: no driver ok second" in output


def test_wrong_values_fail_the_self_check(monkeypatch):
    monkeypatch.setattr(diagnostics, "make_primitive", lambda code: lambda x: x.reshape(96, 64) + 1)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        diagnostics.CHECKS["a result that is not contiguous"]()


def test_a_system_with_no_memory_map_has_no_clashes(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(diagnostics, "_MEMORY_MAP", tmp_path / "absent")
    monkeypatch.setattr(diagnostics, "CHECKS", {})
    diagnostics.report()
    assert "FileNotFoundError" not in capsys.readouterr().out


def test_two_builds_of_cudnn_clash_but_two_of_cublas_do_not():
    installed = {
        "nvidia-cudnn-cu12": "9.10.2.21",
        "nvidia-cudnn-cu13": "9.19.0.56",
        "nvidia-cublas-cu12": "12.8.4.1",
        "nvidia-cublas": "13.1.0.3",
    }
    (clash,) = diagnostics.package_clashes(installed, {})
    assert "nvidia-cudnn-cu12 9.10.2.21 and nvidia-cudnn-cu13 9.19.0.56" in clash


def test_a_library_older_than_a_framework_needs_is_named():
    installed = {"nvidia-cudnn-cu13": "9.9.0.52", "nvidia-nccl-cu13": "2.28.9"}
    requirements = {
        "torch": ['nvidia-cudnn-cu13==9.9.0.52; platform_system == "Linux"', "sympy>=1.13"],
        "jax-cuda13-plugin": [
            'nvidia-cudnn-cu13<10.0,>=9.12.0.46; extra == "with-cuda"',
            'nvidia-nccl-cu13>=2.27.7; extra == "with-cuda"',
            'nvidia-cufft>=12; extra == "with-cuda"',
        ],
    }
    (clash,) = diagnostics.package_clashes(installed, requirements)
    assert "jax-cuda13-plugin needs nvidia-cudnn-cu13 9.12.0.46, but 9.9.0.52" in clash


def test_two_loaded_copies_of_one_library_clash():
    paths = [
        "/env/nvidia/libcudnn.so.9",
        "/usr/lib/libcudnn.so.9.1.0",
        "/env/nvidia/libcudnn_ops.so.9",
        "/env/nvidia/libcudnn_ops.so.9",
        "/env/nvidia/libcublas.so.12",
        "/env/nvidia/libcublas.so.13",
    ]
    memory_map = "".join(f"7f00-7f10 r-xp 00000000 fe:00 42    {path}\n" for path in paths)
    (clash,) = diagnostics.loaded_clashes(memory_map)
    assert "/env/nvidia/libcudnn.so.9 and /usr/lib/libcudnn.so.9.1.0" in clash
