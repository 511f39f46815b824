"""x @ weight.T, with tiles that follow the problem's size and bits that do not."""

import functools

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import MULTIPROCESSORS, Tile, ceil_div, launch
from harnesses.kernels.gpu.persistent_matmul import add_last, copyable, persistent_matmul

# For 16-bit inputs, largest first. Tensor cores take K sixteen at a time under all of them.
TILES = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 5),
    Tile(16, 64, 256, 4, 4),
    Tile(16, 16, 512, 2, 4),
)
# One depth for both: padding K with more zeros could turn an underflowed -0 into +0.
FLOAT32_TILES = (Tile(64, 64, 32, 4, 3), Tile(16, 32, 32, 4, 3))
FLOAT64_TILES = (Tile(16, 32, 64, 4, 3),)

_BAND = tl.constexpr(8)  # row tiles that run together, and so share weight tiles in L2


@functools.lru_cache(maxsize=4096)
def choose_tile(rows: int, columns: int, itemsize: int) -> Tile:
    """The largest tile that is not mostly padding and still keeps the GPU busy."""
    tiles = {2: TILES, 4: FLOAT32_TILES, 8: FLOAT64_TILES}[itemsize]
    tallest = 16 if rows <= 16 else 64 if rows <= 64 else 128
    for tile in tiles:
        programs = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if tile == TILES[0]:  # So large that a half-empty last wave costs more than it gains.
            busy = programs >= 0.85 * ceil_div(programs, MULTIPROCESSORS) * MULTIPROCESSORS
        else:
            busy = programs >= 0.6 * MULTIPROCESSORS
        if tile.rows <= tallest and busy:
            return tile
    return tiles[-1]


@triton.jit
def dot_in_order(
    x_rows: tl.tensor,
    row_inside: tl.tensor,
    weight_rows: tl.tensor,
    depth: tl.tensor,
    BLOCK_K: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Products of the rows that start at two vectors of pointers, in one accumulator each."""
    wide: tl.constexpr = tl.float64 if x_rows.dtype.element_ty == tl.float64 else tl.float32
    k = tl.arange(0, BLOCK_K)
    x = x_rows[:, None] + k[None, :]
    weight = weight_rows[None, :] + k[:, None]
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), wide)
    # If the loop might not run, ptxas makes each tensor-core instruction wait for the last.
    tl.assume(depth > 0)
    for start in range(0, depth, BLOCK_K):
        if WHOLE_BLOCKS:
            a = tl.load(x, row_inside[:, None], 0.0)
            b = tl.load(weight)
        else:
            a = tl.load(x, row_inside[:, None] & (k[None, :] < depth - start), 0.0)
            b = tl.load(weight, k[:, None] < depth - start, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=wide)
        x += BLOCK_K
        weight += BLOCK_K
    return total


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> None:
    band_size = _BAND * tl.cdiv(columns, BLOCK_N)
    band_start = tl.program_id(0) // band_size * _BAND
    band_height = tl.minimum(tl.cdiv(rows, BLOCK_M) - band_start, _BAND)
    place = tl.program_id(0) % band_size
    row = (band_start + place % band_height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = place // band_height * BLOCK_N + tl.arange(0, BLOCK_N)

    weight_rows = weight + tl.minimum(column, columns - 1).to(tl.int64) * weight_stride
    total = dot_in_order(x + row * x_stride, row < rows, weight_rows, depth, BLOCK_K, WHOLE_BLOCKS)
    if bias is not None:
        total = add_last(total, tl.load(bias + column, column < columns, 0.0)[None, :])
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], total, inside)


def matmul(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    """[rows, K] by [N, K], where an element depends on its own two rows alone.

    K is walked in order into one float32 accumulator, never split and never in TF32. The bias is
    added last, and the sum is rounded once. With a float64 result the accumulator is float64.
    """
    if out_dtype == torch.float64:
        # Triton cannot feed its float64 tensor-core product from narrower loads.
        x, weight = x.double(), weight.double()
    (rows, depth), columns = x.shape, weight.shape[0]
    if not depth:  # The kernel counts on at least one product.
        x, weight, depth = x.new_zeros((rows, 1)), weight.new_zeros((columns, 1)), 1
    out = x.new_empty((rows, columns), dtype=out_dtype)
    if rows > 16 and x.dtype == out_dtype and copyable(x, weight, out):
        return persistent_matmul(out, x, weight, bias)
    tile = choose_tile(rows, columns, x.itemsize)
    launch(
        _matmul,
        ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns),
        *(out, x, weight, bias, rows, columns, depth, x.stride(0), weight.stride(0)),
        *(tile.rows, tile.columns, tile.depth, depth % tile.depth == 0),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
