"""Megatron's experts, each a parameter of its own, as one MXFP8 operand."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from harnesses.kernels.gradients import differentiable
from harnesses.kernels.mxfp8_linear import mxfp8_of
from harnesses.precision.storage import placeholder


def with_precision(stacked: Callable[[list[Any]], Tensor], weights: list[Any]) -> Tensor:
    """`stacked(weights)`, which also computes in the format that the weights do."""
    mxfp8 = mxfp8_of(weights[0])
    if mxfp8 is None:
        return stacked(weights)
    stack: Any
    if mxfp8.stored is None:
        stack = stacked(weights)
    else:
        empty = placeholder(weights[0].detach(), (len(weights), *weights[0].shape))
        stack = differentiable(lambda *_: empty, lambda grad, *_: grad.unbind(), *weights)
    stack.mxfp8 = mxfp8.experts
    return stack
