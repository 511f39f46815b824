"""x @ weight.T for many rows: TMA loads the tiles, and each program takes several."""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harnesses.kernels.gpu.launch import MULTIPROCESSORS, Tile, ceil_div

# Each with the nanoseconds that it took an H200 for each element of K.
TILES = {
    Tile(64, 32, 256, 4, 4): 2.0,
    Tile(64, 64, 128, 4, 6): 2.7,
    Tile(64, 128, 128, 4, 4): 3.6,
    Tile(128, 128, 64, 4, 6): 5.7,
    Tile(128, 256, 64, 8, 3): 11.2,
}
_FETCH = 0.06  # The nanoseconds for a weight from memory, while every multiprocessor fetches.
_BAND = tl.constexpr(8)  # row tiles that run together, and so share weight tiles in L2


@functools.lru_cache(maxsize=4096)
def choose_tile(rows: int, columns: int) -> Tile:
    """The tile with which the busiest multiprocessor finishes first."""

    def time(tile: Tile) -> float:
        down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
        each = max(TILES[tile], _FETCH * tile.columns / down)
        return ceil_div(down * across, MULTIPROCESSORS) * each

    return min(TILES, key=time)


@triton.jit
def corner(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    band_start = tile // (across * _BAND) * _BAND
    band_height = tl.minimum(down - band_start, _BAND)
    place = tile % (across * _BAND)
    return band_start + place % band_height, place // band_height


@triton.jit
def add_last(total: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """`total + bias`. Triton would fold a plain sum into the start of a lone dot's accumulator."""
    return tl.fma(total, tl.cast(1.0, total.dtype), bias.to(total.dtype))


@triton.jit(do_not_specialize=["down", "across", "steps"])
def _persistent_matmul(
    out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SEVERAL: tl.constexpr,
) -> None:
    tl.assume(steps > 0)
    # The store counts tiles for itself, which lets the next tile's loads start before it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=SEVERAL):
        row, column = corner(tile, down, across)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            a = x.load([row * BLOCK_M, step * BLOCK_K])
            b = weight.load([column * BLOCK_N, step * BLOCK_K])
            total = tl.dot(a, b.T, total)
        finished += tl.num_programs(0)
        row, column = corner(finished, down, across)
        if bias is not None:
            place = column * BLOCK_N + tl.arange(0, BLOCK_N)
            total = add_last(total, tl.load(bias + place, place < out.shape[1], 0.0)[None, :])
        out.store([row * BLOCK_M, column * BLOCK_N], total.to(out.dtype))


def copyable(*matrices: torch.Tensor) -> bool:
    """Whether they have 16 bits, and rows at multiples of 16 bytes, as TMA needs."""
    return all(
        it.itemsize == 2
        and it.stride(0) >= it.shape[1] > 0
        and (it.data_ptr() | 2 * it.stride(0) | 2 * it.shape[1]) % 16 == 0
        and len(it) > 0
        for it in matrices
    )


def persistent_matmul(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Fill `out` with the bits that `matmul`'s own kernel gives."""
    tile = choose_tile(*out.shape)
    down, across = ceil_div(len(x), tile.rows), ceil_div(len(weight), tile.columns)
    with torch.cuda.device_of(out):
        _persistent_matmul[(min(MULTIPROCESSORS, down * across),)](
            TensorDescriptor.from_tensor(out, [tile.rows, tile.columns]),
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
            *(bias, down, across, ceil_div(x.shape[1], tile.depth), *tile[:3]),
            down * across > MULTIPROCESSORS,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
        )
    return out
