"""Joins a back end's forward pass to a backward pass in ordinary torch.

Only forward passes are invariant. A backward pass takes the output's gradient and the forward
pass's arguments, and returns gradients for the leading arguments; autograd casts them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Backward = Callable[..., Sequence[Tensor | None]]


def differentiable(forward: Callable[..., Tensor], backward: Backward, *arguments: Any) -> Tensor:
    """Runs `forward(*arguments)`, involving autograd only if an argument needs a gradient."""
    if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
        return _Operator.apply(forward, backward, *arguments)
    return forward(*arguments)


def derivative_of(formula: Callable[..., Tensor]) -> Callable[..., list[Any]]:
    """A backward pass that recomputes `formula` in at least float32, and differentiates that."""

    def backward(grad: Tensor, *arguments: Any) -> list[Any]:
        leaves = {
            index: value.detach().to(torch.promote_types(value.dtype, torch.float32))
            for index, value in enumerate(arguments)
            if isinstance(value, Tensor) and value.is_floating_point()
        }
        inputs = [leaf.requires_grad_() for leaf in leaves.values()]
        with torch.enable_grad():
            result = formula(*(leaves.get(index, value) for index, value in enumerate(arguments)))
        found = torch.autograd.grad(result, inputs, grad.to(result.dtype))
        by_index = dict(zip(leaves, found, strict=True))
        return [by_index.get(index) for index in range(len(arguments))]

    return backward


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., Tensor], backward: Backward, *arguments: Any
    ) -> Tensor:
        ctx.derivative = backward
        ctx.constants = [None if isinstance(a, Tensor) else a for a in arguments]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arguments))
        return forward(*arguments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        found = ctx.derivative(grad, *arguments)
        return None, None, *found, *[None] * (len(arguments) - len(found))
