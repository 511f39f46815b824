"""The sum of a token's expert outputs."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import ceil_div, launch

_BLOCK = 512


@triton.jit
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    slot_stride: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    source = outputs + row * row_stride + column
    total = tl.zeros((BLOCK,), tl.float64)
    for _ in tl.static_range(SLOTS):
        total += tl.load(source, column < width, 0.0).to(tl.float32).to(tl.float64)
        source += slot_stride
    tl.store(out + row * width + column, total.to(tl.float32), column < width)


def combine(outputs: torch.Tensor) -> torch.Tensor:
    """Sum [rows, k, H] over k: in float64 in slot order, rounded to float32, then to the dtype."""
    rows, slots, width = outputs.shape
    out = outputs.new_empty((rows, width))
    launch(
        _combine,
        rows * ceil_div(width, _BLOCK),
        *(out, outputs, width, outputs.stride(0), outputs.stride(1), slots, _BLOCK),
        num_warps=2,
    )
    return out
