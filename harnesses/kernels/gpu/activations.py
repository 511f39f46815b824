"""The activations, with the routing probability applied before the one rounding.

`KIND` is an operator's name. Each operator's docstring gives its arithmetic.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.dispatch import unit_stride
from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch

Gradients = tuple[torch.Tensor | None, ...]

_ROWS, _COLUMNS = 4, 256
_ALPHA = tl.constexpr(1.702)
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(1.5957692), tl.constexpr(0.07135482)


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """NaN stays NaN."""
    limit = tl.cast(LIMIT, tl.float32)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return tl.where(gate > limit, limit, gate), up


@triton.jit
def activate(value: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """In float32. `up` is None for squared ReLU, and is what `sigmoid_gate` scales."""
    if KIND == "squared_relu":
        value = tl.where(value <= 0.0, 0.0, value)
        value *= value
    elif KIND == "swiglu":
        value = tl.div_rn(value, 1.0 + accurate_exp(-value)) * up
    elif KIND == "geglu":
        logit = (value * value * _GELU_CUBIC + _GELU_LINEAR) * value
        value = tl.div_rn(value, 1.0 + accurate_exp(-logit)) * up
    elif KIND == "clamped_swiglu":
        value, up = _clamp(value, up, LIMIT)
        value = tl.div_rn(value, 1.0 + accurate_exp(-(value * _ALPHA))) * (up + 1.0)
    else:
        tl.static_assert(KIND == "sigmoid_gate")
        value = tl.div_rn(up, 1.0 + accurate_exp(-value))
    return value


@triton.jit
def _derivatives(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """A gated activation's result, and its slopes along the gate and along `up`."""
    if KIND == "sigmoid_gate":
        sigmoid = tl.sigmoid(gate)
        result, along_gate, along_up = up * sigmoid, up * sigmoid * (1.0 - sigmoid), sigmoid
    elif KIND == "swiglu":
        sigmoid = tl.sigmoid(gate)
        along_up = gate * sigmoid
        result, along_gate = along_up * up, (sigmoid + along_up * (1.0 - sigmoid)) * up
    elif KIND == "geglu":
        cubic = gate * gate * _GELU_CUBIC
        sigmoid = tl.sigmoid((cubic + _GELU_LINEAR) * gate)
        along_up, steepness = gate * sigmoid, 3.0 * cubic + _GELU_LINEAR
        result, along_gate = along_up * up, (sigmoid + along_up * (1.0 - sigmoid) * steepness) * up
    else:
        inner_gate, inner_up = _clamp(gate, up, LIMIT)
        sigmoid = tl.sigmoid(inner_gate * _ALPHA)
        along_up, factor = inner_gate * sigmoid, inner_up + 1.0
        result = along_up * factor
        along_gate = (sigmoid + along_up * (1.0 - sigmoid) * _ALPHA) * factor
        along_gate = tl.where(gate == inner_gate, along_gate, 0.0)
        along_up = tl.where(up == inner_up, along_up, 0.0)
    return result, along_gate, along_up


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
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _block(rows, width, ROWS, COLUMNS)
    value = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if up is None:
        value = activate(value, None, KIND, LIMIT)
    else:
        factor = tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
        value = activate(value, factor, KIND, LIMIT)
    if probs is not None:
        value *= tl.load(probs + row, row < rows, 0.0)
    tl.store(out + row * width + column, value, inside)


def _activate(
    kind: str,
    x: torch.Tensor,
    up: torch.Tensor | None,
    probs: torch.Tensor | None,
    limit: float | None = None,
) -> torch.Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    launch(
        _activation,
        ceil_div(rows, _ROWS) * ceil_div(width, _COLUMNS),
        *(out, x, up, None if probs is None else probs.contiguous(), rows, width),
        *(x.stride(0), 0 if up is None else up.stride(0), kind, limit, _ROWS, _COLUMNS),
    )
    return out


def swiglu(gate: torch.Tensor, up: torch.Tensor, probs: torch.Tensor | None) -> torch.Tensor:
    return _activate("swiglu", gate, up, probs)


def squared_relu(x: torch.Tensor, probs: torch.Tensor | None) -> torch.Tensor:
    return _activate("squared_relu", x, None, probs)


def geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _activate("geglu", gate, up, None)


def clamped_swiglu(
    gate: torch.Tensor, up: torch.Tensor, probs: torch.Tensor | None, limit: float
) -> torch.Tensor:
    return _activate("clamped_swiglu", gate, up, probs, limit)


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return _activate("sigmoid_gate", unit_stride(gate.expand_as(x)), x, None)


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
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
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
        result, slope, along_up = _derivatives(value, factor, KIND, LIMIT)
        tl.store(grad_up + row * width + column, weighted * along_up, inside)
    tl.store(grad_x + row * width + column, weighted * slope, inside)
    if probs is not None:
        across = tl.cdiv(width, COLUMNS)
        target = shares + row * across + tl.program_id(0) % across
        tl.store(target, tl.sum(given * result, 1, keep_dims=True), row < rows)


def activation_backward(
    grad: torch.Tensor, x: torch.Tensor, up: torch.Tensor | None, probs: torch.Tensor | None
) -> Gradients:
    """Of SwiGLU, or of squared ReLU if `up` is None."""
    return _backward("squared_relu" if up is None else "swiglu", grad, x, up, probs)


def geglu_backward(grad: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> Gradients:
    return _backward("geglu", grad, gate, up, None)[:2]


def clamped_swiglu_backward(
    grad: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    probs: torch.Tensor | None,
    limit: float,
) -> Gradients:
    return _backward("clamped_swiglu", grad, gate, up, probs, limit)


def sigmoid_gate_backward(grad: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> Gradients:
    # One gate for a whole row gets the sum of its columns' gradients, which are kept in float32.
    spread = gate if gate.shape == x.shape else gate.float().expand_as(x).contiguous()
    grad_gate, grad_x, _ = _backward("sigmoid_gate", grad, spread, x, None)
    return grad_x, grad_gate.sum_to_size(gate.shape)


def _backward(
    kind: str,
    grad: torch.Tensor,
    x: torch.Tensor,
    up: torch.Tensor | None,
    probs: torch.Tensor | None,
    limit: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    rows, width = x.shape
    across = ceil_div(width, _COLUMNS)
    grad_x, grad_up = x.new_empty(x.shape), None if up is None else up.new_empty(x.shape)
    shares = None if probs is None else probs.new_empty((rows, across))
    launch(
        _activation_backward,
        ceil_div(rows, _ROWS) * across,
        *(grad_x, grad_up, shares, grad.contiguous(), x, up, probs, rows, width),
        *(x.stride(0), 0 if up is None else up.stride(0), kind, limit, _ROWS, _COLUMNS),
    )
    return grad_x, grad_up, None if shares is None else shares.sum(1)
