"""BF16 values of MXFP8 blocks, in one pass over memory.

Both kernels work on the bits, so they need no FP8 instructions. Every finite result is exactly a
BF16 value, which is why dropping float32's lower half rounds nothing.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch

BLOCKS = 128  # Of 32 values, for each program.


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _upper_half(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) >> 16


@triton.jit(do_not_specialize=["blocks"])
def _round(out: tl.tensor, x: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    place, inside = block[:, None] * 32 + tl.arange(0, 32)[None, :], (block < blocks)[:, None]
    bits = tl.load(x + place, inside, 0).to(tl.int32)
    magnitude = (bits & 0x7FFF) << 16
    largest = tl.max(magnitude, 1)[:, None]
    scale = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 1)
    scaled = _as_float(magnitude) * _as_float((254 - scale) << 23)
    # A float32 sum with 2^20 times its binade keeps three bits. E4M3's last binade is 2^-6.
    binade = tl.maximum(scaled.to(tl.int32, bitcast=True) >> 23, 121)
    large = _as_float((binade + 20) << 23)
    rounded = _upper_half((scaled + large - large) * _as_float(scale << 23)) | (bits & 0x8000)
    tl.store(out + place, tl.where(largest < 0x7F800000, rounded, 0x7FC0).to(tl.int16), inside)


def round_to_mxfp8(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    blocks = x.numel() // 32
    operands = out.view(torch.int16), x.contiguous().view(torch.int16)
    launch(_round, ceil_div(blocks, BLOCKS), *operands, blocks, BLOCKS)
    return out


@triton.jit
def _dequantise(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # In blocks.
    BLOCKS: tl.constexpr,
) -> None:
    each: tl.constexpr = (ROWS * WIDTH + BLOCKS - 1) // BLOCKS
    across: tl.constexpr = (WIDTH + 3) // 4
    matrix = (tl.program_id(0) // each).to(tl.int64)
    block = tl.program_id(0) % each * BLOCKS + tl.arange(0, BLOCKS)
    row, column, inside = block // WIDTH, block % WIDTH, block < ROWS * WIDTH
    tile = (matrix * ((ROWS + 127) // 128) + row // 128) * across + column // 4
    within = row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    scale = tl.load(scales + tile * 512 + within, inside, 0).to(tl.int32)

    place = (matrix * (ROWS * WIDTH) + block)[:, None] * 32 + tl.arange(0, 32)[None, :]
    byte = tl.load(data + place, inside[:, None], 0).to(tl.int32)
    # In float32's fields, E4M3's bits read as 2^-120 times their value, subnormal ones too.
    value = _as_float((byte & 0x7F) << 20) * _as_float(tl.full((), 247 << 23, tl.int32))
    bits = _upper_half(value * _as_float(scale << 23)[:, None]) | ((byte & 0x80) << 8)
    tl.store(out + place, bits.to(tl.int16), inside[:, None])


def dequantise(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """From the canonical layout: contiguous E4M3 [..., N, K], and each matrix's tiled scales."""
    out = data.new_empty(data.shape, dtype=torch.bfloat16)
    rows, width = data.shape[-2], data.shape[-1] // 32
    programs = data.shape[:-2].numel() * ceil_div(rows * width, BLOCKS)
    operands = out.view(torch.int16), data.view(torch.uint8), scale
    launch(_dequantise, programs, *operands, rows, width, BLOCKS)
    return out
