"""Root-mean-square normalisation."""

import torch
from torch import Tensor

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable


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
