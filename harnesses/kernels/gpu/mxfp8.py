"""Between BF16 values and MXFP8 blocks, each way in one pass over memory.

The kernels work on the bits, so they need no FP8 instructions.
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
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _values_of(block: tl.tensor) -> tl.tensor:
    return block[:, None] * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def _scale_place(
    row: tl.tensor, column: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """For a row that counts through all matrices."""
    matrix, own = row // HEIGHT, row % HEIGHT
    tile = (matrix * ((HEIGHT + 127) // 128) + own // 128) * ((WIDTH + 3) // 4) + column // 4
    return tile * 512 + own % 32 * 16 + own % 128 // 32 * 4 + column % 4


@triton.jit
def _encode(bf16: tl.tensor) -> tl.tuple:
    """The bytes of each block's values, and the byte of its scale."""
    largest = tl.max(bf16 & 0x7FFF, 1)
    # 448 is 1.75 × 2^8, so a mantissa above 1.75 carries into the exponent.
    scale = tl.maximum(((tl.minimum(largest, 0x7F80) + 0x1F) >> 7) - 8, 1)
    scaled = _as_float((bf16 & 0x7FFF) << 16) * _as_float((254 - scale) << 23)[:, None]
    # A float32 sum with 2^20 times its binade keeps three bits. E4M3's last binade is 2^-6.
    large = _as_float((tl.maximum(_bits(scaled) >> 23, 121) + 20) << 23)
    # Times 2^-120, a value has E4M3's fields as its float32 bits, a subnormal one too.
    small = (scaled + large - large) * _as_float(tl.full((), 7 << 23, tl.int32))
    byte = (_bits(small) >> 20 & 0x7F) | (bf16 >> 8 & 0x80)
    return byte, tl.where(largest == 0, 0, tl.where(largest >= 0x7F80, 255, scale))


@triton.jit
def _decode(byte: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What a BF16 value was rounded to is a BF16 value, so dropping the lower half is exact."""
    value = _as_float((byte & 0x7F) << 20) * _as_float(tl.full((), 247 << 23, tl.int32))
    bits = _bits(value * _as_float(scale << 23)[:, None]) >> 16
    return (bits | (byte & 0x80) << 8).to(tl.int16)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """`round_to_mxfp8` of a BF16 tile whose rows are whole blocks."""
    blocks = tl.reshape(x, (x.numel // 32, 32)).to(tl.int16, bitcast=True)
    byte, scale = _encode(blocks.to(tl.int32))
    return tl.reshape(_decode(byte, scale), x.shape).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["blocks"])
def _round(out: tl.tensor, x: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    place, inside = _values_of(block), (block < blocks)[:, None]
    byte, scale = _encode(tl.load(x + place, inside, 0).to(tl.int32))
    tl.store(out + place, _decode(byte, scale), inside)


@triton.jit(do_not_specialize=["blocks"])
def _quantise(
    data: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    places: tl.tensor,
    blocks: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    row, column, inside = block // WIDTH, block % WIDTH, block < blocks
    byte, scale = _encode(tl.load(x + _values_of(block), inside[:, None], 0).to(tl.int32))
    if places is not None:
        row = tl.load(places + row, inside, 0)
    tl.store(data + _values_of(row * WIDTH + column), byte.to(tl.uint8), inside[:, None])
    tl.store(scales + _scale_place(row, column, HEIGHT, WIDTH), scale.to(tl.uint8), inside)


@triton.jit(do_not_specialize=["blocks"])
def _dequantise(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    place, inside = _values_of(block.to(tl.int64)), block < blocks
    scale = tl.load(scales + _scale_place(block // WIDTH, block % WIDTH, HEIGHT, WIDTH), inside, 0)
    byte = tl.load(data + place, inside[:, None], 0)
    tl.store(out + place, _decode(byte.to(tl.int32), scale.to(tl.int32)), inside[:, None])


def round_to_mxfp8(x: torch.Tensor) -> torch.Tensor:
    out, blocks = torch.empty_like(x), x.numel() // 32
    operands = out.view(torch.int16), x.view(torch.int16)
    launch(_round, ceil_div(blocks, BLOCKS), *operands, blocks, BLOCKS)
    return out


def quantise(
    data: torch.Tensor, scale: torch.Tensor, x: torch.Tensor, rows: torch.Tensor | None
) -> None:
    blocks, shape = x.numel() // 32, (data.shape[-2], data.shape[-1] // 32)
    operands = data.view(torch.uint8), scale, x.view(torch.int16), rows
    launch(_quantise, ceil_div(blocks, BLOCKS), *operands, blocks, *shape, BLOCKS)


def dequantise(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    out = data.new_empty(data.shape, dtype=torch.bfloat16)
    blocks, shape = data.numel() // 32, (data.shape[-2], data.shape[-1] // 32)
    operands = out.view(torch.int16), data.view(torch.uint8), scale
    launch(_dequantise, ceil_div(blocks, BLOCKS), *operands, blocks, *shape, BLOCKS)
    return out
