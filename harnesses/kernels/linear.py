"""The dense matmul."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[rows, K] @ weight[N, K].T + bias`, whose result for a row depends on that row alone.

    Products are accumulated in float32 in an order that no row count changes. The bias is added
    in float32, and the sum is rounded once.
    """
    check_linear("linear", x, weight, bias)
    operands = unit_stride(x), unit_stride(weight), unit_stride(bias)
    return differentiable(backend(x).matmul, linear_backward, *operands, x.dtype)


def check_linear(operator: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check(f"{operator}: x", x, ("rows", "K"))
    check(f"{operator}: weight", weight, ("N", x.shape[1]), (x.dtype,), beside=x)
    check(f"{operator}: bias", bias, weight.shape[:1], beside=x)


def linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    # Torch's 16-bit matmuls are several times slower than float32 on most CPUs.
    dtype = torch.promote_types(grad.dtype, torch.float32) if grad.is_cpu else grad.dtype
    grad = grad.to(dtype)
    grad_bias = None if bias is None else grad.sum(0, dtype=torch.float32)
    return grad @ weight.to(dtype), grad.T @ x.to(dtype), grad_bias


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any) -> Tensor:
    return functional.linear(x, weight, bias)


def _sample(draw: Draws, rows: int, inner: int, outer: int) -> Arguments:
    x, weight = draw.operands(rows, outer, inner)
    return {"x": x, "weight": weight, "bias": None}


OPERATOR = Operator(linear, ("x",), _reference, _sample, mxfp8=True)
