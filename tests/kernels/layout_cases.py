"""Layouts, and bit-for-bit checks of any function that copies them.

As a script, this runs one check on the kernels in Triton's interpreter.
"""

import contextlib
import math
import sys
import threading
from unittest import mock

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from jaxtorch_prim.kernels import copy as copying
from jaxtorch_prim.kernels import toolchain

DTYPES = [
    torch.uint8,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.uint16,
    torch.float32,
    torch.int64,
    torch.complex64,
    torch.complex128,
]
GUARD_BYTES = 64
GUARD = 0xA5


def random_bits(*shape, dtype=torch.float32, device="cpu"):
    """Includes NaNs with payloads and denormals, which a copy through floats could change."""
    count = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (count,), dtype=torch.uint8, device=device).view(dtype).view(shape)


def bits(tensor):
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def check_copy(copy, sources, shift=0):
    """Also checks the bytes on either side of each destination, `shift` elements off alignment."""
    buffers, destinations = [], []
    for source in sources:
        start = GUARD_BYTES + shift * source.itemsize
        size = start + source.nbytes + GUARD_BYTES
        buffer = torch.full((size,), GUARD, dtype=torch.uint8, device=source.device)
        buffers.append((buffer[:start], buffer[-GUARD_BYTES:]))
        destinations.append(buffer[start:-GUARD_BYTES].view(source.dtype).view(source.shape))
    copy(sources, destinations)
    for source, destination, guards in zip(sources, destinations, buffers, strict=True):
        layout = source.dtype, source.shape, source.stride(), source.storage_offset()
        assert torch.equal(bits(destination), bits(source)), layout
        assert all((guard == GUARD).all() for guard in guards), layout


@st.composite
def views(draw, device, sizes, ranks, dtypes=DTYPES, steps=(1, 1, 1, 2, 3, 0)):
    """Any order of axes, with steps, padded rows, broadcasts and an offset."""
    shape = draw(st.lists(st.sampled_from(sizes), min_size=ranks[0], max_size=ranks[1]))
    while math.prod(shape) > 40_000:
        shape.pop()
    strides, extent = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = extent * draw(st.sampled_from(steps))
        extent = max(extent, strides[axis] * shape[axis]) + draw(st.sampled_from([0, 0, 0, 1, 16]))
    offset = draw(st.sampled_from([0, 0, 0, 1, 2, 4, 16]))
    memory = random_bits(extent + offset, dtype=draw(st.sampled_from(dtypes)), device=device)
    return memory.as_strided(shape, strides, offset)


def _for_all(strategy, examples, copy):
    @seed(0)
    @settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(strategy, st.sampled_from([0, 0, 0, 1, 2]))
    def check(sources, shift):
        check_copy(copy, sources, shift)

    check()


def any_layout(copy, device):
    source = views(device, [0, 1, 2, 2, 3, 3, 4, 5, 8, 16], (0, 6))
    _for_all(st.tuples(source), 200, copy)


def transposes(copy, device):
    source = views(device, [2, 3, 16, 32, 33, 48, 64, 130, 144], (2, 4), steps=[1])
    _for_all(st.tuples(source), 200, copy)
    for dtype in DTYPES:
        images = random_bits(2, 3, 40, 48, dtype=dtype, device=device)
        check_copy(copy, [images.permute(0, 2, 3, 1)])
        check_copy(copy, [images.view(2, 40, 48, 3).permute(0, 3, 1, 2)])
        check_copy(copy, [random_bits(272, 144, dtype=dtype, device=device).T])
        check_copy(
            copy, [random_bits(2, 3, 16, 48, dtype=dtype, device=device).permute(1, 3, 0, 2)]
        )


def many_small(copy, device):
    source = views(device, [1, 2, 3, 8, 48], (0, 4), dtypes=[torch.uint8, torch.float32])
    _for_all(st.lists(source, min_size=12, max_size=24), 10, copy)
    # More tensors than one launch has slots, some of them longer than one block.
    lengths = [4 * (n + 1) for n in range(66)] + [10_000, 4, 4100]
    check_copy(copy, [random_bits(n, device=device) for n in lengths])
    blocks = [random_bits(n, 3, 5, 8, device=device) for n in (2, 3, 70, 4, 5)]
    check_copy(copy, [block.permute(2, 1, 0, 3) for block in blocks])


def far_offsets(copy, device):
    """Reads past 2**32 from memory that is otherwise untouched, so on a CPU never allocated."""
    memory = torch.empty(2**32 + 4096, dtype=torch.uint8, device=device)
    for shape, strides in [((5, 7), (2**30, 3)), ((129, 5), (1, 2**30))]:
        source = memory.as_strided(shape, strides)
        source.copy_(random_bits(*shape, dtype=torch.uint8, device=device))
        check_copy(copy, [source])


CHECKS = {check.__name__: check for check in (any_layout, transposes, many_small, far_offsets)}


@contextlib.contextmanager
def interpreted_launches():
    """Makes `copy_into` launch its kernels on the CPU, and lists them. Needs TRITON_INTERPRET=1."""
    from jaxtorch_prim.kernels.launcher import KERNELS

    launched, one_at_a_time = [], threading.Lock()

    def launch_all(plan, reads, writes, device):
        for launch in plan.launches:
            kernel, index_bits, constants = launch.variant
            arguments = launch.arguments(reads, writes)
            with one_at_a_time:
                KERNELS[kernel][launch.programs,](*arguments, **dict(constants))
            launched.append(f"{kernel}/{index_bits}")
        return True

    with (
        mock.patch.multiple(copying, _KERNEL_DEVICES=("cpu",), _launch=launch_all),
        mock.patch.object(toolchain, "_usable", True),
    ):
        yield launched


if __name__ == "__main__":
    torch.manual_seed(0)
    with interpreted_launches() as launched:
        CHECKS[sys.argv[1]](copying.copy_into, "cpu")
    print(*set(launched))
