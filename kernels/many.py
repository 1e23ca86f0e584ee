"""Many small copies in one launch."""

import triton
import triton.language as tl

from .addressing import program_number
from .strided import copy_block


@triton.jit
def _pick(
    values: tl.tuple, slot: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tensor:
    """`values[FIRST + slot * STEP]`. Kernel parameters cannot be indexed at run time."""
    picked = values[FIRST]
    for candidate in tl.static_range(1, SLOTS):
        picked = tl.where(slot == candidate, values[FIRST + candidate * STEP], picked)
    return picked


@triton.jit
def many_copies(
    sources: tl.tuple,
    destinations: tl.tuple,
    records: tl.tuple,
    WORD: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Each program finds its tensor, then copies one block of it.

    `records` holds, slot after slot, the tensor's first program, its sizes and its strides.
    Everything travels as kernel parameters, since a table in device memory would need an upload.
    """
    RECORD: tl.constexpr = 1 + 2 * RANK
    program = program_number(INDEX_BITS)
    slot = program * 0
    for candidate in tl.static_range(1, SLOTS):
        slot += (program >= records[candidate * RECORD]).to(tl.int32)

    block = program - _pick(records, slot, 0, RECORD, SLOTS)
    count = 1
    sizes: tl.tuple = ()
    strides: tl.tuple = ()
    for axis in tl.static_range(RANK):
        size = _pick(records, slot, 1 + axis, RECORD, SLOTS)
        count *= size
        sizes += (size,)
        strides += (_pick(records, slot, 1 + RANK + axis, RECORD, SLOTS),)

    source = _pick(sources, slot, 0, 1, SLOTS)
    destination = _pick(destinations, slot, 0, 1, SLOTS)
    copy_block(source, destination, block, count, sizes, strides, WORD, RANK, LANES, BLOCK)
