"""Collectives with gradients. Their forward passes only move values, so they change no bit."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def exchange(x: Tensor, group: Any) -> Tensor:
    """All-to-all: rank r gets every rank's `x[r]`, in rank order."""
    return _Exchange.apply(x, group)


def gathered(x: Tensor, group: Any, dim: int = 0) -> Tensor:
    """Every rank's tensor, joined in rank order. It has no gradient."""
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.detach().contiguous(), group)
    return torch.cat(parts, dim)


def shared(x: Tensor, group: Any) -> Tensor:
    """For a value that every rank has, and uses for its own part: their gradients are summed."""
    return _Shared.apply(x, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, arrived = group, x.new_empty(x.shape)
        dist.all_to_all_single(arrived, x.contiguous(), group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return exchange(grad, ctx.group), None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
