"""Joins a back end's forward pass to a backward pass.

Only forward passes are invariant. A backward pass takes the output's gradient and the forward
pass's arguments, and returns gradients for the leading arguments; autograd casts them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Backward = Callable[..., Sequence[Tensor | None]]


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)


def differentiable(
    forward: Callable[..., Tensor], backward: Backward, *arguments: Any, keep: bool = False
) -> Tensor:
    """Runs `forward(*arguments)`, involving autograd only if an argument needs a gradient.

    With `keep`, the backward pass gets the result as a last argument.
    """
    if needs_gradient(*arguments):
        return _Operator.apply(forward, backward, keep, *arguments)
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
        ctx: Any, forward: Callable[..., Tensor], backward: Backward, keep: bool, *arguments: Any
    ) -> Tensor:
        result = forward(*arguments)
        saved = (*arguments, result) if keep else arguments
        ctx.derivative = backward
        ctx.constants = [None if isinstance(a, Tensor) else a for a in saved]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in saved))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        found = None, None, None, *ctx.derivative(grad, *arguments)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))
