"""Rotary position embedding."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.rms_norm import inverse_rms
from harnesses.kernels.gpu.tree import tree_sum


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

    source = x + row * row_stride + head * head_stride + column
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if weight is not None:
        tl.static_assert(HALF == BLOCK)  # Only then are the halves the two branches of the tree.
        inverse = inverse_rms(tree_sum(low * low) + tree_sum(high * high), eps, 2 * HALF)
        low = low * inverse * tl.load(weight + column).to(tl.float32)
        high = high * inverse * tl.load(weight + HALF + column).to(tl.float32)
        dtype: tl.constexpr = out.dtype.element_ty
        low, high = low.to(dtype).to(tl.float32), high.to(dtype).to(tl.float32)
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

    With a `weight`, each head first goes through `rms_norm`. D must then be a power of two.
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
