"""The general copy, from any strides to row-major."""

import triton
import triton.language as tl

from .addressing import offset_of, program_number, word_pointer


@triton.jit
def copy_block(
    source: tl.tensor,
    destination: tl.tensor,
    block: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    WORD: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Counts, sizes and strides are in vectors of LANES words, each one access and one unravel."""
    vector = block * BLOCK + tl.arange(0, BLOCK)
    read = offset_of(vector, sizes, strides, RANK)
    write = vector
    inside = vector < count
    if LANES > 1:
        lane = tl.arange(0, LANES)[None, :]
        read = read[:, None] * LANES + lane
        write = write[:, None] * LANES + lane
        inside = inside[:, None]
    values = tl.load(word_pointer(source, WORD, LANES) + read, mask=inside)
    tl.store(word_pointer(destination, WORD, LANES) + write, values, mask=inside)


@triton.jit
def strided_copy(
    source: tl.tensor,
    destination: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    WORD: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = program_number(INDEX_BITS)
    copy_block(source, destination, block, count, sizes, strides, WORD, RANK, LANES, BLOCK)
