"""The gate on attention's result, or on a shared expert's."""

from torch import Tensor

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """`x / (1 + exp(-gate))` in float32, rounded once.

    `x` is [rows, H], and `gate` is [rows, H] or [rows, 1]. The division is part of the contract:
    `x * sigmoid(gate)` rounds differently.
    """
    check("sigmoid_gate: x", x, ("rows", "H"))
    width = 1 if gate.shape[1:] == (1,) else x.shape[1]
    check("sigmoid_gate: gate", gate, (len(x), width), (x.dtype,), beside=x)
    backward = backend(x).sigmoid_gate_backward if x.is_cuda else derivative_of(_reference)
    return differentiable(backend(x).sigmoid_gate, backward, unit_stride(x), unit_stride(gate))


def _reference(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


def _sample(draw: Draws, rows: int, width: int, gates: int) -> Arguments:
    """`gates` is 1, or the width."""
    return {"x": draw.normal(rows, width), "gate": draw.normal(rows, gates, scale=2)}


OPERATOR = Operator(sigmoid_gate, ("x", "gate"), _reference, _sample, widened=True)
