"""The squared ReLU activation."""

import torch
from torch import Tensor

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator, weighted


def squared_relu(x: Tensor, probs: Tensor | None = None) -> Tensor:
    """`max(x, 0)² * probs`, from left to right in float32, rounded once.

    `x` is [rows, I], and the routing probabilities `probs` are float32[rows]. NaN stays NaN.
    """
    check("squared_relu: x", x, ("rows", "I"))
    check("squared_relu: probs", probs, x.shape[:1], (torch.float32,), beside=x)
    backward = _gpu_backward if x.is_cuda else derivative_of(_reference)
    return differentiable(backend(x).squared_relu, backward, unit_stride(x), unit_stride(probs))


def _gpu_backward(grad: Tensor, x: Tensor, probs: Tensor | None) -> tuple[Tensor, Tensor | None]:
    grad_x, _, grad_probs = backend(x).activation_backward(grad, x, None, probs)
    return grad_x, grad_probs


def _reference(x: Tensor, probs: Tensor | None = None) -> Tensor:
    return weighted(x.relu().square(), probs)


def _sample(draw: Draws, rows: int, width: int, routed: bool = False) -> Arguments:
    return {"x": draw.normal(rows, width)} | ({"probs": draw.uniform(rows)} if routed else {})


OPERATOR = Operator(squared_relu, ("x", "probs"), _reference, _sample)
