"""The GeGLU activation, with GELU in its tanh form."""

from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of, differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gate / (1 + exp(-z)) * up`, from left to right in float32, rounded once.

    `gate` and `up` are [rows, I], and z is `(gate * gate * 0.07135482 + 1.5957692) * gate`. That is
    GELU's tanh form, without the cancellation of `1 + tanh(z / 2)` at a negative gate.
    """
    check("geglu: gate", gate, ("rows", "I"))
    check("geglu: up", up, gate.shape, (gate.dtype,), beside=gate)
    backward = backend(gate).geglu_backward if gate.is_cuda else derivative_of(_reference)
    return differentiable(backend(gate).geglu, backward, unit_stride(gate), unit_stride(up))


def _reference(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def _sample(draw: Draws, rows: int, width: int) -> Arguments:
    gate, up = draw.normal(2, rows, width, scale=2)
    return {"gate": gate, "up": up}


OPERATOR = Operator(geglu, ("gate", "up"), _reference, _sample, widened=True)
