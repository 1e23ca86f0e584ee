"""The tiled transpose, for when source and destination are adjacent along different axes."""

import triton
import triton.language as tl

from .addressing import offset_of, program_number, word_pointer


@triton.jit
def tiled_transpose(
    source: tl.tensor,
    destination: tl.tensor,
    row_vectors: tl.tensor,
    column_vectors: tl.tensor,
    source_column_stride: tl.tensor,
    destination_row_stride: tl.tensor,
    batch_sizes: tl.tuple,
    source_batch_strides: tl.tuple,
    destination_batch_strides: tl.tuple,
    WORD: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    RANK: tl.constexpr,
    READ_LANES: tl.constexpr,
    WRITE_LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Reads a tile down its columns and writes it along its rows.

    Triton sees that the two accesses are adjacent along different axes, and turns the tile in
    shared memory. Extents arrive in vectors, so multiplying by the lanes proves their alignment.
    """
    rows = row_vectors * READ_LANES
    columns = column_vectors * WRITE_LANES
    row_tiles = tl.cdiv(rows, TILE_ROWS)
    column_tiles = tl.cdiv(columns, TILE_COLUMNS)

    # One grid axis, since the other two stop at 65,535.
    tile = program_number(INDEX_BITS)
    column = tile % column_tiles * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    row = tile // column_tiles % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    matrix = tile // column_tiles // row_tiles
    inside = (row < rows) & (column < columns)

    start = offset_of(matrix, batch_sizes, source_batch_strides, RANK)
    read = (start + column * source_column_stride) * READ_LANES + row
    values = tl.load(word_pointer(source, WORD, READ_LANES) + read, mask=inside)

    start = offset_of(matrix, batch_sizes, destination_batch_strides, RANK)
    write = (start + row * destination_row_stride) * WRITE_LANES + column
    tl.store(word_pointer(destination, WORD, WRITE_LANES) + write, values, mask=inside)
