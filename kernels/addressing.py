"""Index arithmetic that the Triton kernels share."""

import triton
import triton.language as tl


@triton.jit
def word_pointer(address: tl.tensor, WORD: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Kernels take addresses, not tensors: an integer view of each would cost microseconds."""
    if WORD == 1:
        pointer = address.to(tl.int64).to(tl.pointer_type(tl.int8))
    elif WORD == 2:
        pointer = address.to(tl.int64).to(tl.pointer_type(tl.int16))
    elif WORD == 4:
        pointer = address.to(tl.int64).to(tl.pointer_type(tl.int32))
    else:
        pointer = address.to(tl.int64).to(tl.pointer_type(tl.int64))
    # Triton only emits wide accesses where it is told of the alignment.
    return tl.multiple_of(pointer, WORD * LANES)


@triton.jit
def program_number(INDEX_BITS: tl.constexpr) -> tl.tensor:
    """Every offset derives from this, so its width decides theirs."""
    number = tl.program_id(0)
    if INDEX_BITS == 64:
        number = number.to(tl.int64)
    return number


@triton.jit
def offset_of(
    index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, RANK: tl.constexpr
) -> tl.tensor:
    """Where the element with this row-major index lies."""
    offset = index * 0
    for axis in tl.static_range(RANK - 1, 0, -1):
        outer = index // sizes[axis]
        offset += (index - outer * sizes[axis]) * strides[axis]
        index = outer
    return offset + index * strides[0]
