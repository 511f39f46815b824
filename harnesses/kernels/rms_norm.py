"""Root-mean-square normalisation."""

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm of `x[rows, H]`, whose result for a row depends on that row alone.

    Squares are summed in float32 over a fixed tree. The normalised value is multiplied by the
    weight in float32 and rounded once.
    """
    check("rms_norm: x", x, ("rows", "H"))
    check("rms_norm: weight", weight, x.shape[1:], beside=x)
    backward = backend(x).rms_norm_backward if x.is_cuda else _backward
    return differentiable(backend(x).rms_norm, backward, unit_stride(x), unit_stride(weight), eps)


@derivative_of
def _backward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _sample(draw: Draws, rows: int, width: int, eps: float) -> Arguments:
    """Small rows show a wrong epsilon."""
    x = draw.normal(rows, width) * draw.powers(rows, 1, low=-6, high=3)
    return {"x": x, "weight": 1 + draw.normal(width, scale=0.1), "eps": eps}


OPERATOR = Operator(rms_norm, ("x",), _reference, _sample, widened=True)
