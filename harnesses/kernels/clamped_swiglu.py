"""GPT-OSS's activation: SwiGLU with clamped inputs, a steeper sigmoid and `up + 1`."""

import torch
from torch import Tensor

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator, weighted


def clamped_swiglu(
    gate: Tensor, up: Tensor, probs: Tensor | None = None, limit: float = 7.0
) -> Tensor:
    """`g / (1 + exp(-1.702 * g)) * (u + 1) * probs`, from left to right in float32, rounded once.

    g is `gate[rows, I]` clamped to at most `limit`, and u is `up[rows, I]` clamped to ±`limit`.
    The routing probabilities `probs` are float32[rows]. NaN stays NaN.
    """
    check("clamped_swiglu: gate", gate, ("rows", "I"))
    check("clamped_swiglu: up", up, gate.shape, (gate.dtype,), beside=gate)
    check("clamped_swiglu: probs", probs, gate.shape[:1], (torch.float32,), beside=gate)
    check_limit("clamped_swiglu", limit)
    kernels, operands = backend(gate), (unit_stride(gate), unit_stride(up), unit_stride(probs))
    backward = kernels.clamped_swiglu_backward if gate.is_cuda else derivative_of(_reference)
    return differentiable(kernels.clamped_swiglu, backward, *operands, float(limit))


def check_limit(operator: str, limit: float) -> None:
    if not limit > 0:
        raise ValueError(f"{operator}: limit={limit} is out of range. Use a positive number.")


def _reference(gate: Tensor, up: Tensor, probs: Tensor | None = None, limit: float = 7.0) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return weighted(gate * (1.702 * gate).sigmoid() * (up + 1), probs)


def _sample(
    draw: Draws, rows: int, width: int, routed: bool = False, limit: float = 7.0
) -> Arguments:
    gate, up = draw.normal(2, rows, width, scale=limit / 2)
    return {"gate": gate, "up": up, "probs": draw.uniform(rows) if routed else None, "limit": limit}


OPERATOR = Operator(clamped_swiglu, ("gate", "up", "probs"), _reference, _sample, widened=True)
