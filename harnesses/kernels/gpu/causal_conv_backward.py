"""The gradients of the short convolution: first through SiLU, then through the taps."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch

_ROWS, _COLUMNS = 64, 64


@triton.jit
def _block(CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(CHANNELS, COLUMNS)
    block = (tl.program_id(0) // across).to(tl.int64)
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return block, block * ROWS + tl.arange(0, ROWS)[:, None], channel, channel < CHANNELS


@triton.jit
def _shifted(
    x: tl.tensor,
    stride: tl.tensor,
    owners: tl.tensor,
    row: tl.tensor,
    shift: tl.tensor,
    tokens: tl.tensor,
    used: tl.tensor,
) -> tl.tensor:
    """The rows `shift` further on, and zeros where those are of another sequence."""
    other = row + shift
    owner = tl.load(owners + row, row < tokens, -1)
    same = (owner >= 0) & (tl.load(owners + other, (other >= 0) & (other < tokens), -1) == owner)
    return tl.load(x + other * stride, same & used, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _through_silu(
    grad_total: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    owners: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, row, channel, used = _block(CHANNELS, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, used, 0.0).to(tl.float32)
    for tap in tl.static_range(WINDOW):
        inputs = _shifted(x + channel, stride, owners, row, tap + 1 - WINDOW, tokens, used)
        total += inputs * tl.load(weight + tap * CHANNELS + channel, used, 0.0).to(tl.float32)
    sigmoid = 1.0 / (1.0 + accurate_exp(-total))
    given = _shifted(grad + channel, CHANNELS, owners, row, 0, tokens, used)
    result = given * sigmoid * (1.0 + total * (1.0 - sigmoid))
    tl.store(grad_total + row * CHANNELS + channel, result, (row < tokens) & used)


@triton.jit(do_not_specialize=["tokens"])
def _through_taps(
    grad_x: tl.tensor,
    sums: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    owners: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`sums` gets this block's share of each tap's gradient, and then of the bias's."""
    block, row, channel, used = _block(CHANNELS, ROWS, COLUMNS)
    sums += block * (WINDOW + 1) * CHANNELS + channel
    inputs = _shifted(x + channel, stride, owners, row, 0, tokens, used)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(WINDOW):
        given = _shifted(
            grad_total + channel, CHANNELS, owners, row, WINDOW - 1 - tap, tokens, used
        )
        total += given * tl.load(weight + tap * CHANNELS + channel, used, 0.0).to(tl.float32)
        tl.store(sums + tap * CHANNELS, tl.sum(given * inputs, 0, keep_dims=True), used)
    tl.store(sums + WINDOW * CHANNELS, tl.sum(given, 0, keep_dims=True), used)
    tl.store(grad_x + row * CHANNELS + channel, total, (row < tokens) & used)


def causal_conv_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    batch: StateBatch,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    tokens, (channels, window) = len(x), weight.shape
    blocks, taps = ceil_div(tokens, _ROWS), weight.T.contiguous()
    grad_x, grad_total = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)
    sums = grad_total.new_empty((blocks, window + 1, channels))
    programs = blocks * ceil_div(channels, _COLUMNS)
    shared = batch.owners(tokens).int(), tokens, x.stride(0), channels, window, _ROWS, _COLUMNS
    launch(_through_silu, programs, grad_total, grad.contiguous(), x, taps, bias, *shared)
    launch(_through_taps, programs, grad_x, sums, grad_total, x, taps, *shared)
    totals = sums.sum(0)
    return grad_x, totals[:-1].T, None if bias is None else totals[-1]
