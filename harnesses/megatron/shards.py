"""How one tensor of a checkpoint lies in a rank's parameters, for reading and writing it."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from harnesses.megatron.compat.fp8 import Fp8Weight
from harnesses.megatron.groups import gather
from harnesses.precision import storage


@dataclass(frozen=True)
class Placement:
    """Megatron fuses tensors by interleaving them, and then gives each rank an equal shard."""

    parameter: Tensor
    group: Any  # None where every rank has the whole.
    dim: int
    places: range | Tensor  # Along `dim`, where the joined shards hold each entry of this tensor.
    fp8: Fp8Weight | None = field(default=None, kw_only=True)  # Megatron's own storage, if any.

    @property
    def parameters(self) -> list[Tensor]:
        return [self.parameter]

    @property
    def shape(self) -> list[int]:
        shape = list(self.parameter.shape)
        shape[self.dim] = len(self.places)
        return shape

    def read(self) -> Tensor:
        joined = self.fp8.read() if self.fp8 else storage.read(self.parameter)
        if self.group is not None:
            joined = gather(self.group, joined, self.dim)
        if isinstance(self.places, range):
            return joined.narrow(self.dim, self.places.start, len(self.places))
        return joined.index_select(self.dim, self._within(0, joined.shape[self.dim])[1])

    def write(self, tensor: Tensor) -> None:
        shard = self.parameter.detach()
        size = shard.shape[self.dim]
        ours, places = self._within(0 if self.group is None else self.group.rank() * size, size)
        values = tensor.to(shard).index_select(self.dim, ours)
        if self.fp8:
            self.fp8.write(self.dim, places, values)
        else:
            storage.write(self.parameter, self.dim, places, values)

    def _within(self, first: int, size: int) -> tuple[Tensor, Tensor]:
        return _within(self.places, first, size, self.parameter.device)


@dataclass(frozen=True)
class Stacked:
    """One tensor with every expert's weight, transposed, or with every expert's bias."""

    parameters: list[Any]  # Of this rank's experts.
    group: Any  # The expert-parallel one.
    interleaved: bool  # The tensor alternates between the two halves of a parameter's rows.

    @property
    def shape(self) -> list[int]:
        return [len(self.parameters) * self.group.size(), *reversed(self.parameters[0].shape)]

    def read(self) -> Tensor:
        own = torch.stack([it.detach().t() for it in self.parameters])
        if self.interleaved:
            own = own.unflatten(-1, (2, -1)).mT.flatten(-2)
        return gather(self.group, own)

    def write(self, tensor: Tensor) -> None:
        own = tensor.chunk(self.group.size())[self.group.rank()]
        if self.interleaved:
            own = own.unflatten(-1, (-1, 2)).mT.flatten(-2)
        for parameter, values in zip(self.parameters, own, strict=True):
            parameter.detach().copy_(values.t())


Placed = Placement | Stacked
Named = tuple[str, Placed]


def plain(parameter: Tensor, group: Any = None, dim: int = 0, length: int = 0) -> Placement:
    length = length or parameter.shape[dim] * (1 if group is None else group.size())
    return Placement(parameter, group, dim, range(length))


@cache
def sections(groups: int, sizes: tuple[int, ...]) -> list[range | Tensor]:
    """The places of tensors that are fused as `groups` groups, each with `sizes` of their rows."""
    parts = torch.arange(groups * sum(sizes), device="cpu").view(groups, -1).split(sizes, 1)
    return [range(it[0, 0], it[0, -1] + 1) if groups == 1 else it.flatten() for it in parts]


def joined(parts: list[range | Tensor]) -> Tensor:
    return torch.cat([torch.as_tensor(it, device="cpu") for it in parts])


@cache
def _within(
    places: range | Tensor, first: int, size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The entries that fall within `size` places from `first`, and where they fall."""
    own = torch.as_tensor(places, device="cpu") - first
    inside = (own >= 0) & (own < size)
    return inside.nonzero()[:, 0].to(device), own[inside].to(device)
