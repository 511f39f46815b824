"""Tiles of rows for sequences of any lengths, which the host need not know."""

import triton
import triton.language as tl

SEARCH = tl.constexpr(256)  # Sequences that are looked at together.


def ragged_tiles(rows: int, sequences: int, tile_rows: int) -> int:
    """How many tiles `find_sequence` shares out."""
    return rows // tile_rows + sequences


@triton.jit
def find_sequence(
    offsets: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """The sequence that owns a tile, and the tile's place within it.

    Sequence i starts at tile `offsets[i] * GROUP // BLOCK_M + i`. That wastes at most one
    tile a sequence and needs no running total. A tile before them all gets a negative place.
    """
    sequence = 0
    for start in range(1, sequences, SEARCH):
        index = start + tl.arange(0, SEARCH)
        first = tl.load(offsets + index, index < sequences, 0) * GROUP // BLOCK_M + index
        sequence += tl.sum(((index < sequences) & (first <= tile)).to(tl.int32))
    return sequence, tile - (tl.load(offsets + sequence) * GROUP // BLOCK_M + sequence)
