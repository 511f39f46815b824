"""RMSNorm."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.launch import MULTIPROCESSORS, ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum


@triton.jit
def inverse_rms(sum_of_squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(sum_of_squares, WIDTH * 1.0) + eps))


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
        values = values.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, values, inside)
        values = values.to(tl.float32)
    inverse = inverse_rms(tree_sum(values * values), eps, WIDTH)
    tl.store(out + row * WIDTH + column, values * inverse * gain, inside)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """RMSNorm whose result for a row depends on that row alone.

    Squares are summed in float32 over a fixed tree. The normalised value is multiplied by the
    weight in float32 and rounded once.
    """
    return _normalise(x, weight, eps, None, None)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rms_norm` of `x + residual`, and that sum, which is rounded before the norm."""
    total = x.new_empty(x.shape)
    return _normalise(x, weight, eps, residual.contiguous(), total), total


def _normalise(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: torch.Tensor | None,
    total: torch.Tensor | None,
) -> torch.Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    block = next_power_of_two(width)
    block_rows = max(1, 1024 // block)
    launch(
        _rms_norm,
        ceil_div(rows, block_rows),
        *(out, x, weight, residual, total, rows, x.stride(0), float(eps), width, block_rows, block),
        num_warps=4 if block <= 4096 else 8,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    grad_x: tl.tensor,
    shares: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    share = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & (column < WIDTH)
        values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
        given = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        normalised = tl.where(inside, values * inverse, 0.0)
        share += given * normalised
        given *= gain
        along = tl.sum(given * normalised, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + row * WIDTH + column, (given - normalised * along) * inverse, inside)
    target = shares + tl.program_id(0) * WIDTH + column
    tl.store(target, tl.sum(share, 0, keep_dims=True), column < WIDTH)


def rms_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each program adds up the weight's gradient over its own rows."""
    rows, width = x.shape
    block = next_power_of_two(width)
    block_rows = max(1, 2048 // block)
    programs = min(ceil_div(rows, block_rows), 4 * MULTIPROCESSORS)
    grad_x, shares = x.new_empty(x.shape), x.new_empty((programs, width), dtype=torch.float32)
    launch(
        _rms_norm_backward,
        programs,
        *(grad_x, shares, grad.contiguous(), x, weight, rows, x.stride(0), float(eps)),
        *(width, block_rows, block),
        num_warps=8,
    )
    return grad_x, shares.sum(0)
