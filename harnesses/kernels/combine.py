"""The sum over a row's experts."""

from torch import Tensor

from harnesses.kernels.dispatch import backend, check
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.record import Arguments, Draws, Operator


def combine(outputs: Tensor) -> Tensor:
    """Sums `outputs[rows, k, H]` over its slots, unweighted.

    Slots are added in order in float64. The sum is rounded to float32, and then to the dtype.
    """
    check("combine: outputs", outputs, ("rows", "k", "H"))
    return differentiable(backend(outputs).combine, _backward, outputs.contiguous())


def _backward(grad: Tensor, outputs: Tensor) -> tuple[Tensor]:
    return (grad.unsqueeze(1).expand_as(outputs),)


def _reference(outputs: Tensor) -> Tensor:
    return outputs.sum(1)


def _sample(draw: Draws, rows: int, top_k: int, width: int) -> Arguments:
    return {"outputs": draw.normal(rows, top_k, width)}


OPERATOR = Operator(combine, ("outputs",), _reference, _sample)
