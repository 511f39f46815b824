"""A sum whose order the compiler cannot choose."""

import triton
import triton.language as tl


@triton.constexpr_function
def _levels(width: int) -> int:
    return width.bit_length() - 1


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """Sum [rows, width] to [rows, 1] by adding neighbours, level by level.

    Each step adds exactly two numbers, and that commutes, so the bits are the same however the
    values are spread over threads.
    """
    for _ in tl.static_range(_levels(x.shape[1])):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), axis=2)
    return x
