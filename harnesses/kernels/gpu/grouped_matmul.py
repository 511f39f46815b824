"""Every expert's matmul in one launch."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harnesses.kernels.gpu.hopper import on_hopper
from harnesses.kernels.gpu.launch import Tile, ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.matmul import FLOAT32_TILES, dot_in_order
from harnesses.kernels.gpu.mxfp8_matmul import dot_with_mxfp8, scale_words
from harnesses.kernels.gpu.persistent_experts import persistent_experts, suits
from harnesses.kernels.gpu.persistent_matmul import add_last, copyable

# Each with the most rows that an expert may have on average for it to be chosen.
TILES = (
    (8, Tile(16, 64, 128, 4, 4)),
    (20, Tile(32, 128, 128, 4, 3)),
    (96, Tile(64, 128, 64, 4, 3)),
    (384, Tile(128, 128, 64, 8, 3)),
    (float("inf"), Tile(128, 128, 64, 4, 3)),
)
# With more rows, dequantising a weight once beats doing so in every tile.
MXFP8_TILES = (
    (8, Tile(16, 64, 128, 4, 3)),
    (20, Tile(32, 64, 128, 4, 3)),
    (128, Tile(64, 128, 128, 4, 2)),
)


def choose_tile(rows: int, experts: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return FLOAT32_TILES[-1 if rows <= 16 * experts else 0]
    tiles = MXFP8_TILES if itemsize == 1 else TILES
    return next(tile for most, tile in tiles if rows <= most * experts)


def reads_mxfp8(x: torch.Tensor, rows: int, experts: int) -> bool:
    """Whether the kernels take MXFP8 weights for this many rows."""
    return rows <= MXFP8_TILES[-1][0] * experts and on_hopper(x)


def worth_copying(tile: Tile, x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether TMA can load these tiles, and they are large enough to gain by it."""
    return tile.rows >= 64 and weight.is_contiguous() and copyable(x, weight.flatten(0, 1))


@triton.jit
def find_rows(
    offsets: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    tile: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its rows, and which of them are that expert's.

    The rows after the last expert's are one more group. A spare tile gets a group beyond that.
    """
    group = tl.arange(0, GROUPS)
    starts = tl.minimum(tl.load(offsets + group, group <= experts, rows), rows)
    ends = tl.minimum(tl.load(offsets + group + 1, group < experts, rows), rows)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    first = tl.load(offsets + expert, expert <= experts, rows)
    first += (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M
    end = tl.minimum(tl.load(offsets + expert + 1, expert < experts, rows), rows)
    row = first.to(tl.int64) + tl.arange(0, BLOCK_M)
    return expert, row, row < end


@triton.jit(
    do_not_specialize=["rows", "experts"], do_not_specialize_on_alignment=["offsets", "probs"]
)
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    offsets: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    probs: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, BLOCK_N)
    expert, row, real = find_rows(
        offsets, rows, experts, tl.program_id(0) // across, GROUPS, BLOCK_M
    )
    if expert > experts:
        return
    start = tl.program_id(0) % across * BLOCK_N
    column = start + tl.arange(0, BLOCK_N)
    place = row if places is None else tl.load(places + row, real, 0).to(tl.int64)
    target = out + place[:, None] * columns + column[None, :]
    inside = real[:, None] & (column < columns)[None, :]
    if expert == experts:
        tl.store(target, 0.0, inside)
        return

    if x_tiles is None:
        weight += expert.to(tl.int64) * expert_stride
        weight_row = tl.minimum(column, columns - 1)
        x_rows, weight_rows = x + row * x_stride, weight + weight_row.to(tl.int64) * weight_stride
        if scales is None:
            total = dot_in_order(x_rows, real, weight_rows, depth, BLOCK_K, WHOLE_BLOCKS)
        else:
            words = scale_words(scales, expert, weight_row, columns, depth)
            total = dot_with_mxfp8(x_rows, real, weight_rows, words, depth, WHOLE_BLOCKS)
    else:  # What a tile holds of the next expert's rows or columns is not stored.
        first, total = tl.min(row).to(tl.int32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        tl.assume(depth > 0)
        for k in range(0, depth, BLOCK_K):
            a, b = x_tiles.load([first, k]), weight_tiles.load([expert * columns + start, k])
            total = tl.dot(a, b.T, total)
    if bias is not None:
        term = tl.load(bias + expert * columns + column, column < columns, 0.0)[None, :]
        if probs is not None:
            total = total.to(out.dtype.element_ty).to(tl.float32)
            term = term.to(tl.float32) * tl.load(probs + place, real, 0.0)[:, None]
        total = add_last(total, term)
    tl.store(target, total, inside)


def grouped_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    places: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    probs: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows `offsets[e]:offsets[e + 1]` by `weight[e]`, each with the bits that `matmul` gives it.

    `offsets` starts at 0. Rows from its last entry on are zeros. The grid is an upper bound and
    each program finds its own expert, so the host never needs the counts. `places`, a permutation,
    says where each row's result goes. With `scales`, the weight is MXFP8 data: see `reads_mxfp8`.
    With `probs`, one for each place, `probs * bias` is added to the rounded result.
    """
    rows, (experts, columns, depth) = x.shape[0], weight.shape
    if not depth:  # The kernel counts on at least one product.
        x, weight, depth = x.new_zeros((rows, 1)), weight.new_zeros((experts, columns, 1)), 1
    out = x.new_empty((rows, columns))
    offsets = offsets.contiguous()
    bias, probs = (None if it is None else it.contiguous() for it in (bias, probs))
    if suits(x, weight, rows):
        return persistent_experts(out, x, weight, offsets, bias, places, probs)
    tile = choose_tile(rows, experts, weight.itemsize)
    row_tiles = min(rows, ceil_div(rows, tile.rows) + experts)
    tiles = [None, None]
    if scales is None and worth_copying(tile, x, weight):
        tiles[0] = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth])
        tiles[1] = TensorDescriptor.from_tensor(weight.flatten(0, 1), [tile.columns, tile.depth])
    launch(
        _grouped_matmul,
        row_tiles * ceil_div(columns, tile.columns),
        out,
        *(x, weight, scales, *tiles, offsets, places, bias, probs, rows, experts, columns, depth),
        *(x.stride(0), weight.stride(0), weight.stride(1), next_power_of_two(experts + 1)),
        *(tile.rows, tile.columns, tile.depth, depth % tile.depth == 0),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
