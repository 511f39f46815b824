"""Megatron's experts, each a parameter of its own, as one MXFP8 operand."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from harnesses.kernels.gradients import differentiable
from harnesses.kernels.mxfp8_linear import mxfp8_of
from harnesses.precision.storage import placeholder

Stacker = Callable[[list[Any]], Tensor]


def with_precision(stacked: Stacker) -> Stacker:
    """`stacked`, whose result also computes in the format that the weights do."""

    def stack_weights(weights: list[Any]) -> Tensor:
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

    return stack_weights
