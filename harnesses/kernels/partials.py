"""The sum of a row-parallel matmul's float32 partials, on one rank or across several."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from harnesses.kernels.collectives import exchange, gathered
from harnesses.kernels.dispatch import check

Gather = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Exchange:
    """A `gather` over a process group, with which the built-in operators send less.

    Each rank adds up all partials of its own share of the elements, and only the rounded sums are
    gathered. For one BF16 slice a rank, that is 1.5 times the bytes of a ring all-reduce.
    """

    group: dist.ProcessGroup

    def __call__(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined in rank order."""
        return gathered(tensor, self.group)

    def scatter(self, shares: Tensor) -> Tensor:
        """Rank r gets every rank's `shares[r]`, in rank order."""
        return exchange(shares, self.group)

    def reduce(self, partials: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        _, rows, columns = partials.shape
        received = self.scatter(self._shares(partials.flatten(1)).transpose(0, 1))
        if bias is not None:
            bias = self._shares(bias.repeat(rows))[self.group.rank()]
        total = _add_in_order(received.flatten(0, 1), bias, dtype)
        return self(total)[: rows * columns].view(rows, columns)

    def _shares(self, elements: Tensor) -> Tensor:
        """[..., n] as [..., ranks, n / ranks], padded if the ranks do not divide n."""
        ranks = self.group.size()
        if missing := -elements.shape[-1] % ranks:
            elements = pad(elements, (0, missing))
        return elements.unflatten(-1, (ranks, elements.shape[-1] // ranks))


def count_ranks(gather: Gather | None, device: torch.device) -> int:
    """All of those ranks must ask together."""
    if isinstance(gather, Exchange):
        return gather.group.size()
    return 1 if gather is None else len(gather(torch.zeros((1, 1, 1), device=device)))


def reduce_partials(
    operator: str, partials: Tensor, bias: Tensor | None, dtype: torch.dtype, gather: Gather | None
) -> Tensor:
    """Adds all ranks' `partials[slices, rows, N]` in order, then the bias, and rounds once."""
    if isinstance(gather, Exchange):
        return gather.reduce(partials, bias, dtype)
    if gather is not None:
        shape, own = ("slices", *partials.shape[1:]), partials
        partials = gather(own)
        check(f"{operator}: the result of gather", partials, shape, (torch.float32,), own)
    return _add_in_order(partials, bias, dtype)


def _add_in_order(partials: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    first, *others = partials
    total = sum(others, start=first)
    return (total if bias is None else total + bias.float()).to(dtype)
