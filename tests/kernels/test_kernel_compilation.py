import re

import pytest
import torch
from triton.backends.compiler import GPUTarget

from jaxtorch_prim.kernels import noise, planner
from jaxtorch_prim.kernels.launcher import compile_kernel

pytestmark = pytest.mark.parametrize("architecture", [80, 90])


def request(tensor, offset=0):
    return tensor.shape, tensor.stride(), tensor.itemsize, offset, 0, False


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(requests, architecture):
    (launch,) = planner.plan(tuple(requests)).launches
    kernel = compile_kernel(launch, GPUTarget("cuda", architecture, 32))
    assert kernel.asm["cubin"]
    assert f".target sm_{architecture}" in kernel.asm["ptx"]
    return kernel


def access_bits(kernel, instruction):
    found = re.findall(rf"{instruction}\.global(?:\.v(\d))?\.[bus](\d+)", kernel.asm["ptx"])
    return {int(lanes or 1) * int(bits) for lanes, bits in found}


ALIGNED = {
    "heads": ("strided_copy", [meta(8, 128, 12, 64, dtype=torch.bfloat16).transpose(1, 2)]),
    "broadcast": ("strided_copy", [meta(256).expand(4096, 256)]),
    "huge slice": ("strided_copy", [meta(2**20, 2**14)[:, :4096]]),
    "1-byte transpose": ("tiled_transpose", [meta(4096, 4096, dtype=torch.uint8).T]),
    "2-byte transpose": ("tiled_transpose", [meta(8, 512, 512, dtype=torch.float16).mT]),
    "channels last": ("tiled_transpose", [meta(8, 56, 56, 64).permute(0, 3, 1, 2)]),
    "huge transpose": ("tiled_transpose", [meta(2**16, 2**16, dtype=torch.float64).T]),
    "mixed dtypes": ("many_copies", [meta(64), meta(8, 8, dtype=torch.int8)] * 4),
}


@pytest.mark.parametrize("case", ALIGNED)
def test_aligned_cases_use_only_128_bit_accesses(case, architecture):
    name, sources = ALIGNED[case]
    kernel = compiled(map(request, sources), architecture)
    assert kernel.name == name
    assert access_bits(kernel, "ld") == access_bits(kernel, "st") == {128}
    assert kernel.metadata.shared <= planner.TILE_BYTES * 2


def test_a_misaligned_source_is_read_word_by_word(architecture):
    # The interpreter accepts any address, and a GPU faults on a wide access to this one.
    transpose = compiled([request(meta(256, 256).T, offset=4)], architecture)
    assert (access_bits(transpose, "ld"), access_bits(transpose, "st")) == ({32}, {128})
    rows = compiled([request(meta(256, 256)[:, :128], offset=4)], architecture)
    assert access_bits(rows, "ld") == {32}


def test_the_widest_launch_fits_in_4_kib_of_parameters(architecture):
    source = meta(*[4] * planner.MAX_SHARED_RANK).permute(*range(planner.MAX_SHARED_RANK)[::-1])
    kernel = compiled([request(source)] * planner.SLOT_COUNTS[-1], architecture)
    parameter_bits = re.findall(r"^\s*\.param \.[bus](\d+)", kernel.asm["ptx"], re.MULTILINE)
    assert 2048 < sum(map(int, parameter_bits)) // 8 <= 4096


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_dropout_has_wide_accesses_and_a_narrow_path_for_misaligned_tensors(dtype, architecture):
    kernel = noise.compile_kernel("dropout", dtype, 2, GPUTarget("cuda", architecture, 32))
    assert access_bits(kernel, "ld") >= {128, 8 * dtype.itemsize}
    assert access_bits(kernel, "st") >= {128, 8 * dtype.itemsize, 8}
