"""Query and key heads as tuples of tiles, since a tile's width is a power of two.

Most heads are one piece. Latent attention's 576 values are pieces of 512 and 64, where padding them
to 1024 would not fit in shared memory.
"""

import torch
import triton
import triton.language as tl


@triton.constexpr_function
def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.constexpr_function
def first_size(width: int) -> int:
    return 1 << width.bit_length() - 1 if width > 256 else max(16, 1 << (width - 1).bit_length())


def is_first_piece(v: torch.Tensor, k: torch.Tensor) -> bool:
    """Then one load serves for both, as in latent attention."""
    same = v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    return same and v.shape[-1] == first_size(k.shape[-1]) < k.shape[-1]


@triton.jit
def columns(WIDTH: tl.constexpr) -> tl.tuple:
    """Each piece's columns. Those of the last may run past `WIDTH`."""
    FIRST: tl.constexpr = first_size(WIDTH)
    pieces: tl.tuple = (tl.arange(0, FIRST)[None, :],)
    if FIRST < WIDTH:
        pieces += (FIRST + tl.arange(0, padded(WIDTH - FIRST))[None, :],)
    return pieces


@triton.jit
def load_tile(
    rows: tl.tensor, real: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`rows` and `real` are [n, 1]. What is not real, or lies past `WIDTH`, is zeros."""
    if column.shape[1] != WIDTH:
        real &= column < WIDTH
    return tl.load(rows + column, real, 0.0)


@triton.jit
def load(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    column = columns(WIDTH)
    pieces: tl.tuple = (load_tile(rows, real, column[0], WIDTH),)
    if len(column) > 1:
        pieces += (load_tile(rows, real, column[1], WIDTH),)
    return pieces


@triton.jit
def inner(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Each row's product with each of the other's, walking the pieces in order."""
    total = tl.dot(left[0], tl.trans(right[0]), input_precision="ieee")
    if len(left) > 1:
        total = tl.dot(left[1], tl.trans(right[1]), total, input_precision="ieee")
    return total
