"""The SwiGLU activation."""

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator, weighted


def swiglu(gate: Tensor, up: Tensor, probs: Tensor | None = None) -> Tensor:
    """`gate / (1 + exp(-gate)) * up * probs`, from left to right in float32, rounded once.

    `gate` and `up` are [rows, I], and the routing probabilities `probs` are float32[rows]. The
    division is part of the contract: `gate * sigmoid(gate)` rounds differently.
    """
    check("swiglu: gate", gate, ("rows", "I"))
    check("swiglu: up", up, gate.shape, (gate.dtype,), beside=gate)
    check("swiglu: probs", probs, gate.shape[:1], (torch.float32,), beside=gate)
    operands = unit_stride(gate), unit_stride(up), unit_stride(probs)
    backward = backend(gate).activation_backward if gate.is_cuda else derivative_of(_reference)
    return differentiable(backend(gate).swiglu, backward, *operands)


def _reference(gate: Tensor, up: Tensor, probs: Tensor | None = None) -> Tensor:
    return weighted(functional.silu(gate) * up, probs)


def _sample(draw: Draws, rows: int, width: int, routed: bool = False) -> Arguments:
    gate, up = draw.normal(2, rows, width, scale=2)
    return {"gate": gate, "up": up} | ({"probs": draw.uniform(rows)} if routed else {})


OPERATOR = Operator(swiglu, ("gate", "up", "probs"), _reference, _sample, widened=True)
