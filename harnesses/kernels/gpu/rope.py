"""Rotary position embedding."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.rms_norm import inverse_rms


@triton.jit(
    do_not_specialize=["vectors", "heads", "length"], do_not_specialize_on_alignment=["positions"]
)
def _rope(
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    vectors: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    HALF: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    row, head = vector // heads, vector % heads
    column = tl.arange(0, BLOCK)[None, :]
    inside = (vector < vectors) & (column < HALF)

    position = tl.load(positions + row, vector < vectors, 0).to(tl.int64)
    known = inside & (position >= 0) & (position < length)
    angles = table + position * table_stride + column
    cos = tl.load(angles, known, float("nan"))
    sin = tl.load(angles + HALF, known, float("nan"))
    if REVERSE:
        sin = -sin

    source = x + row * row_stride + head * head_stride
    low = tl.load(source + column, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + column, inside, 0.0).to(tl.float32)
    if weight is not None:
        place = tl.arange(0, 2 * BLOCK)[None, :]
        whole = tl.load(source + place, (vector < vectors) & (place < 2 * HALF), 0.0)
        inverse = inverse_rms(whole.to(tl.float32), eps, 2 * HALF)
        low = low * inverse * tl.load(weight + column, column < HALF, 0.0).to(tl.float32)
        high = high * inverse * tl.load(weight + HALF + column, column < HALF, 0.0).to(tl.float32)
        low, high = low.to(whole.dtype).to(tl.float32), high.to(whole.dtype).to(tl.float32)
    target = out + vector * (2 * HALF) + column
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)


def rope(
    x: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 0.0,
    reverse: bool = False,
) -> torch.Tensor:
    """Rotate the two halves of each head of [rows, heads, D] by `table[position]`, cos | sin.

    Both products are rounded to float32, then their sum, then the result to the input's dtype.
    A position outside the table gives NaN: refusing it would need the host.

    With a `weight`, each head first goes through `rms_norm`, and is rounded as that would.
    """
    rows, heads, width = x.shape
    out = x.new_empty(x.shape)
    block = next_power_of_two(width // 2)
    block_vectors = max(1, 1024 // block)
    launch(
        _rope,
        ceil_div(rows * heads, block_vectors),
        *(out, x, positions.contiguous(), table, weight, float(eps), rows * heads, heads),
        *(len(table), x.stride(0), x.stride(1), table.stride(0)),
        *(width // 2, block_vectors, block, reverse),
    )
    return out
