"""The gated, grouped norm that follows a scan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator
from harnesses.kernels.rms_norm import OPERATOR as RMS_NORM


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int = 1, gate_after: bool = False
) -> Tensor:
    """RMSNorm of `gate / (1 + exp(-gate)) * x`, over each of `groups` equal parts of a row.

    `x` and `gate` are [rows, H], and `weight` is [H]. It is float32 throughout, with squares summed
    over a fixed tree, and is rounded once. A group's result depends on that group alone.

    With `gate_after`, `x` alone is normalised, and multiplied by the weight and then by the gate's
    SiLU.
    """
    check("gated_rms_norm: x", x, ("rows", "H"))
    check("gated_rms_norm: gate", gate, x.shape, (x.dtype,), beside=x)
    check("gated_rms_norm: weight", weight, x.shape[1:], beside=x)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"gated_rms_norm: {groups} groups do not divide a width of {x.shape[1]}.")
    operands = unit_stride(x), unit_stride(gate), unit_stride(weight)
    return differentiable(backend(x).gated_rms_norm, _backward, *operands, eps, groups, gate_after)


def _backward(grad: Tensor, x: Tensor, *others: Any) -> Sequence[Tensor | None]:
    if x.is_cuda:
        return backend(x).gated_rms_norm_backward(grad, x, *others)
    return _plain_backward(grad, x, *others)


@derivative_of
def _plain_backward(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int, gate_after: bool
) -> Tensor:
    gate = functional.silu(gate)
    parts = (x if gate_after else gate * x).unflatten(1, (groups, -1))
    normed = (parts * torch.rsqrt(parts.square().mean(-1, keepdim=True) + eps)).flatten(1) * weight
    return normed * gate if gate_after else normed


def _reference(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, groups: int, gate_after: bool = False
) -> Tensor:
    gate = functional.silu(gate)
    parts = (x if gate_after else gate * x).unflatten(1, (groups, -1))
    normed = functional.rms_norm(parts, parts.shape[-1:], None, eps).flatten(1) * weight
    return normed * gate if gate_after else normed


def _sample(
    draw: Draws, rows: int, width: int, groups: int, eps: float, gate_after: bool = False
) -> Arguments:
    own = {"gate": draw.normal(rows, width), "groups": groups}
    return (
        RMS_NORM.sample(draw, rows, width, eps) | own | ({"gate_after": True} if gate_after else {})
    )


OPERATOR = Operator(gated_rms_norm, ("x", "gate"), _reference, _sample, widened=True)
