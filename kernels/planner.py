"""Decides how each tensor gets into its dense buffer. Plain arithmetic: no torch, no Triton."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .layout import Layout, in_vectors, simplify, vector_lanes

# Up to this size a launch costs more than the copy, so tensors share launches.
SMALL_BYTES = 1 << 20
# A shared launch has many arguments, which only pays from this many tensors on.
MIN_SHARED = 4
# Shared launches come in these widths, so that few variants are compiled. The widest, at the
# highest rank, stays under CUDA's 4 KiB of kernel parameters.
SLOT_COUNTS = (16, 64)
MAX_SHARED_RANK = 4

BLOCK_VECTORS = 1024
TILE_BYTES = 16384
# A matrix smaller than this leaves most of a tile's threads idle.
MIN_TILE_WORDS = 512
# Masked lanes at the end of a block or tile index past the tensor, hence the margin.
MAX_INT32_INDEX = 2**31 - 2 * TILE_BYTES

# Shape, strides, element size, the low four bits of the source's address and of the
# destination's, and whether the addresses are equal. A bare tuple, because one is built for
# every result of every call. None stands for a source whose memory does not hold its values.
Request = tuple[tuple[int, ...], tuple[int, ...], int, int, int, bool] | None


class Variant(NamedTuple):
    """All that selects one compiled kernel. Sizes and strides are left to run time."""

    kernel: str
    index_bits: int
    constants: tuple[tuple[str, int], ...]


class Launch(NamedTuple):
    variant: Variant
    programs: int
    # A position in the requests; for a shared launch, one for each slot.
    tensors: int | tuple[int, ...]
    geometry: tuple[Any, ...]

    def arguments(self, sources: Sequence[int], destinations: Sequence[int]) -> tuple[Any, ...]:
        """The kernel's run-time arguments, given every request's two addresses."""
        if isinstance(self.tensors, int):
            return sources[self.tensors], destinations[self.tensors], *self.geometry
        return (
            tuple([sources[i] for i in self.tensors]),
            tuple([destinations[i] for i in self.tensors]),
            *self.geometry,
        )


class DriverLaunch(NamedTuple):
    """The arguments of `cuLaunchKernel`."""

    function: int
    blocks: int
    threads: int
    shared_bytes: int
    parameters: list[int]


class Plan(NamedTuple):
    """Requests that appear in neither field need no copy."""

    plain: tuple[int, ...]
    launches: tuple[Launch, ...]


class _Copy(NamedTuple):
    position: int
    layout: Layout
    source_offset: int
    destination_offset: int

    def vectors(self) -> tuple[int, Layout]:
        return in_vectors(self.layout, self.source_offset | self.destination_offset)


@lru_cache(maxsize=512)
def plan(requests: tuple[Request, ...]) -> Plan:
    plain: list[int] = []
    alone: list[_Copy] = []
    groups: dict[tuple[int, int, int], list[_Copy]] = defaultdict(list)
    for position, request in enumerate(requests):
        if request is None:
            plain.append(position)
            continue
        shape, strides, itemsize, source_offset, destination_offset, same_address = request
        if 0 in shape:
            continue
        layout = simplify(shape, strides, itemsize, source_offset | destination_offset)
        if same_address and layout.is_dense:
            continue
        copy = _Copy(position, layout, source_offset, destination_offset)
        if _can_share(layout):
            groups[layout.word, copy.vectors()[0], len(layout.sizes)].append(copy)
        else:
            alone.append(copy)

    launches = []
    for group in groups.values():
        for start in range(0, len(group), SLOT_COUNTS[-1]):
            chunk = group[start : start + SLOT_COUNTS[-1]]
            if len(chunk) >= MIN_SHARED:
                launches.append(_shared(chunk))
            else:
                alone += chunk
    for copy in alone:
        if copy.layout.is_dense:
            plain.append(copy.position)
        else:
            launches.append(_transposed(copy) or _strided(copy))
    return Plan(tuple(plain), tuple(launches))


def _can_share(layout: Layout) -> bool:
    return (
        layout.words * layout.word <= SMALL_BYTES
        and len(layout.sizes) <= MAX_SHARED_RANK
        and _index_bits(layout) == 32
    )


def _index_bits(layout: Layout) -> int:
    return 32 if max(layout.words, layout.span) <= MAX_INT32_INDEX else 64


def _variant(kernel: str, layout: Layout, **constants: int) -> Variant:
    bits = _index_bits(layout)
    return Variant(kernel, bits, (("WORD", layout.word), ("INDEX_BITS", bits), *constants.items()))


def _strided(copy: _Copy) -> Launch:
    lanes, vectors = copy.vectors()
    variant = _variant(
        "strided_copy", copy.layout, RANK=len(vectors.sizes), LANES=lanes, BLOCK=BLOCK_VECTORS
    )
    programs = _ceil_div(vectors.words, BLOCK_VECTORS)
    return Launch(variant, programs, copy.position, (vectors.words, vectors.sizes, vectors.strides))


def _shared(copies: list[_Copy]) -> Launch:
    slots = next(count for count in SLOT_COUNTS if count >= len(copies))
    programs = 0
    records = []
    for copy in copies:
        lanes, vectors = copy.vectors()
        records.append((programs, *vectors.sizes, *vectors.strides))
        programs += _ceil_div(vectors.words, BLOCK_VECTORS)

    # Spare slots repeat the last tensor, so it does not matter which of them a program picks.
    spare = slots - len(copies)
    records += records[-1:] * spare
    positions = tuple(copy.position for copy in copies + copies[-1:] * spare)
    layout = copies[0].layout
    variant = _variant(
        "many_copies", layout, RANK=len(layout.sizes), LANES=lanes, BLOCK=BLOCK_VECTORS, SLOTS=slots
    )
    return Launch(variant, programs, positions, (tuple(x for record in records for x in record),))


def _transposed(copy: _Copy) -> Launch | None:
    """Rows run along adjacent words of the source, columns along those of the destination."""
    word, sizes, strides = copy.layout
    if strides[-1] <= 1 or 1 not in strides:
        return None
    row_axis = strides.index(1)
    rows, columns = sizes[row_axis], sizes[-1]
    if rows * columns < MIN_TILE_WORDS:
        return None

    dense = [1] * len(sizes)
    for axis in reversed(range(len(sizes) - 1)):
        dense[axis] = dense[axis + 1] * sizes[axis + 1]
    batch = [axis for axis in range(len(sizes) - 1) if axis != row_axis]
    read = vector_lanes(word, copy.source_offset, rows, strides[-1], *(strides[a] for a in batch))
    write = vector_lanes(word, copy.destination_offset, columns)
    tile_rows, tile_columns = _tile_shape(rows, columns, word)
    row_tiles, column_tiles = _ceil_div(rows, tile_rows), _ceil_div(columns, tile_columns)

    # The axes left over, as (size, source stride, destination stride).
    axes = [(sizes[a], strides[a] // read, dense[a] // write) for a in batch]
    axes = axes or [(1, 0, 0)]
    variant = _variant(
        "tiled_transpose",
        copy.layout,
        RANK=len(axes),
        READ_LANES=read,
        WRITE_LANES=write,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
    )
    matrices = copy.layout.words // (rows * columns)
    matrix = (rows // read, columns // write, strides[-1] // read, dense[row_axis] // write)
    geometry = (*matrix, *zip(*axes, strict=True))
    return Launch(variant, matrices * row_tiles * column_tiles, copy.position, geometry)


def _tile_shape(rows: int, columns: int, word: int) -> tuple[int, int]:
    """As square as the matrix allows: three channels get a long, thin tile."""
    tile_rows = tile_columns = 1
    while tile_rows * tile_columns * word < TILE_BYTES:
        if tile_columns < columns and (tile_columns <= tile_rows or tile_rows >= rows):
            tile_columns *= 2
        elif tile_rows < rows:
            tile_rows *= 2
        else:
            break
    return tile_rows, tile_columns


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
