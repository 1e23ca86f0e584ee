import os
import subprocess
import sys

import pytest
import torch

import layout_cases
from jaxtorch_prim.kernels.copy import copy_into
from jaxtorch_prim.kernels.toolchain import find_problem
from layout_cases import CHECKS, check_copy, random_bits

REACHES = {
    "any_layout": {"strided_copy/32"},
    "transposes": {"tiled_transpose/32"},
    "many_small": {"many_copies/32"},
    "far_offsets": {"strided_copy/64", "tiled_transpose/64"},
}


@pytest.mark.parametrize("check", CHECKS)
def test_kernels_match_contiguous_in_the_interpreter(check):
    # The interpreter patches Triton for the whole process.
    done = subprocess.run(
        [sys.executable, layout_cases.__file__, check],
        env={**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert REACHES[check] <= set(done.stdout.split())


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_kernels_match_contiguous_on_the_device(check):
    assert find_problem() is None
    CHECKS[check](copy_into, "cuda")


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    source = random_bits(2**16 + 1, 2**15, dtype=torch.uint8, device="cuda")
    check_copy(copy_into, [source.T])
    check_copy(copy_into, [source[:, :1].expand(source.shape)])


@pytest.mark.gpu
def test_kernels_follow_the_current_stream_without_synchronising():
    source = torch.zeros(512, 512, device="cuda")
    destination = torch.empty_like(source)
    copy_into([source.T], [destination])
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        source.fill_(1)
        copy_into([source.T], [destination])
        assert not stream.query()
        assert (destination == 1).all()
