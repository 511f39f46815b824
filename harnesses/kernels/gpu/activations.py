"""SwiGLU and squared ReLU, with the routing probability applied before the one rounding."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch

_ROWS, _COLUMNS = 4, 256


@triton.jit
def activate(value: tl.tensor, up: tl.tensor) -> tl.tensor:
    """SwiGLU in float32, or squared ReLU if `up` is None."""
    if up is None:
        value = tl.where(value <= 0.0, 0.0, value)
        value *= value
    else:
        value = tl.div_rn(value, 1.0 + accurate_exp(-value)) * up
    return value


@triton.jit
def _block(
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["probs"])
def _activation(
    out: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    probs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _block(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if up is None:
        value = activate(value, None)
    else:
        value = activate(value, tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32))
    if probs is not None:
        value *= tl.load(probs + row, row < rows, 0.0)
    tl.store(out + row * width + column, value, inside)


def _activate(x: torch.Tensor, up: torch.Tensor | None, probs: torch.Tensor | None) -> torch.Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    launch(
        _activation,
        ceil_div(rows, _ROWS) * ceil_div(width, _COLUMNS),
        *(out, x, up, None if probs is None else probs.contiguous(), rows, width),
        *(x.stride(0), 0 if up is None else up.stride(0), _ROWS, _COLUMNS),
    )
    return out


def swiglu(gate: torch.Tensor, up: torch.Tensor, probs: torch.Tensor | None) -> torch.Tensor:
    """`gate / (1 + exp(-gate)) * up * probs`, left to right in float32, rounded once."""
    return _activate(gate, up, probs)


def squared_relu(x: torch.Tensor, probs: torch.Tensor | None) -> torch.Tensor:
    """`max(x, 0)² * probs`, left to right in float32, rounded once. NaN stays NaN."""
    return _activate(x, None, probs)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["probs"])
def _activation_backward(
    grad_x: tl.tensor,
    grad_up: tl.tensor,
    shares: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    probs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _block(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    given = tl.load(grad + row * width + column, inside, 0.0).to(tl.float32)
    weighted = given if probs is None else given * tl.load(probs + row, row < rows, 0.0)
    if up is None:
        value = tl.where(value <= 0.0, 0.0, value)
        result, slope = value * value, 2.0 * value
    else:
        factor = tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(value)
        silu = value * sigmoid
        result, slope = silu * factor, (sigmoid + silu * (1.0 - sigmoid)) * factor
        tl.store(grad_up + row * width + column, weighted * silu, inside)
    tl.store(grad_x + row * width + column, weighted * slope, inside)
    if probs is not None:
        across = tl.cdiv(width, COLUMNS)
        target = shares + row * across + tl.program_id(0) % across
        tl.store(target, tl.sum(given * result, 1, keep_dims=True), row < rows)


def activation_backward(
    grad: torch.Tensor, x: torch.Tensor, up: torch.Tensor | None, probs: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Of SwiGLU, or of squared ReLU if `up` is None."""
    rows, width = x.shape
    across = ceil_div(width, _COLUMNS)
    grad_x, grad_up = x.new_empty(x.shape), None if up is None else x.new_empty(x.shape)
    shares = None if probs is None else probs.new_empty((rows, across))
    launch(
        _activation_backward,
        ceil_div(rows, _ROWS) * across,
        *(grad_x, grad_up, shares, grad.contiguous(), x, up, probs, rows, width),
        *(x.stride(0), 0 if up is None else up.stride(0), _ROWS, _COLUMNS),
    )
    return grad_x, grad_up, None if shares is None else shares.sum(1)
