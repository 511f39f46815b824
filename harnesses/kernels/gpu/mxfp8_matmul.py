"""The K loop of a matmul that reads its weight as MXFP8. For Hopper alone."""

import triton
import triton.language as tl


@triton.jit
def scale_words(
    scales: tl.tensor, expert: tl.tensor, row: tl.tensor, height: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    """Where each row's first four scales lie, as an int32. The next four are 128 further on."""
    tile = (expert.to(tl.int64) * tl.cdiv(height, 128) + row // 128) * tl.cdiv(depth, 128)
    return scales.to(tl.pointer_type(tl.int32)) + tile * 128 + row % 32 * 4 + row % 128 // 32


@triton.jit
def dot_with_mxfp8(
    x_rows: tl.tensor,
    row_inside: tl.tensor,
    data_rows: tl.tensor,
    words: tl.tensor,
    depth: tl.tensor,
    WHOLE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """`dot_in_order` with the dequantised weight, 128 of K at a time.

    The weight is the left operand, and needs 64 rows for each four warps. Otherwise Triton takes
    `mma.sync` and shuffles K to suit the narrow loads, which changes the bits.
    """
    k = tl.arange(0, 128)[None, :]
    x, data = x_rows[:, None] + k, data_rows[:, None] + k
    total = tl.zeros((data_rows.shape[0], x_rows.shape[0]), tl.float32)
    tl.assume(depth > 0)
    for start in range(0, depth, 128):
        if WHOLE_BLOCKS:
            a, values = tl.load(x + start, row_inside[:, None], 0.0), tl.load(data + start)
        else:
            a = tl.load(x + start, row_inside[:, None] & (k < depth - start), 0.0)
            values = tl.load(data + start, k < depth - start, 0.0)
        exponent = tl.load(words + start)[:, None] >> (k // 32 * 8) & 0xFF
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        total = tl.dot((values.to(tl.float16) * scale).to(a.dtype), tl.trans(a), total)
    return tl.trans(total)
