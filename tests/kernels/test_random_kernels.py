import os
import subprocess
import sys

import pytest

import draw_cases


@pytest.mark.parametrize("check", draw_cases.CHECKS)
def test_random_kernels_in_the_interpreter(check):
    settings = {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": ":".join(sys.path)}
    subprocess.run(
        [sys.executable, draw_cases.__file__, check], env=os.environ | settings, check=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("check", draw_cases.CHECKS)
def test_random_kernels_on_the_device(check):
    draw_cases.CHECKS[check]()
