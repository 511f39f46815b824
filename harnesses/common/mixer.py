"""What lies between the projections of a layer with a recurrent state, for every engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from certify.core.spec import DeltaRule, Mamba2, ModelSpec
from certify.protocol import Setup
from harnesses.common.context import Context
from harnesses.kernels import Kernels, StateBatch

# The convolution's last inputs [slots, channels, kept], and the scan's float32 [slots, H, P, N].
States = tuple[Tensor, Tensor]
Cut = Callable[[Tensor, list[int]], Tensor]


@dataclass(frozen=True)
class Mixer(ABC):
    """One rank's parameters of a layer. Tensor parallelism gives it whole groups of heads."""

    conv_weight: Tensor

    @property
    @abstractmethod
    def width(self) -> int:
        """Of the output projection's input."""

    @abstractmethod
    def block(self, spec: ModelSpec) -> Mamba2 | DeltaRule:
        """The model's block, with only this rank's heads."""

    @abstractmethod
    def mix(
        self,
        kernels: Kernels,
        spec: ModelSpec,
        rows: Tensor,
        batch: StateBatch,
        states: States | None,
    ) -> Tensor:
        """From `rows`, whose columns are the block's `projected`, to [tokens, width]."""

    @abstractmethod
    def _part(self, spec: ModelSpec, cut: Cut) -> Self:
        """With some of the heads. `cut` takes their share of each section of a parameter."""

    def zeros(self, spec: ModelSpec, slots: int, like: Tensor) -> States:
        block = self.block(spec)
        conv = like.new_zeros((slots, len(self.conv_weight), block.taps))
        return conv, like.new_zeros((slots, *_shapes(block)[1]), dtype=torch.float32)

    def across(
        self,
        context: Context | None,
        spec: ModelSpec,
        projected: Tensor,
        mix: Callable[[Self, Tensor], Tensor],
    ) -> Tensor:
        """Call `mix` on whole sequences [length, batch, width], of this rank's heads."""
        if context is None:
            return mix(self, projected)
        block = self.block(spec)
        parts = context.parts(_shapes(block)[0])

        def cut(x: Tensor, sections: list[int]) -> Tensor:
            return torch.cat([it.unflatten(0, (parts, -1)) for it in x.split(sections)], 1)

        mine = self._part(spec, lambda x, sections: cut(x, sections)[context.group.rank() % parts])
        columns = cut(projected.permute(2, 0, 1), [*block.projected.values()]).flatten(0, 1)
        whole = context.to_heads(columns.transpose(0, 1), parts).mT.contiguous()
        return context.to_rows(mix(mine, whole).mT, parts).mT.contiguous()


def _shapes(block: Mamba2 | DeltaRule) -> tuple[int, tuple[int, int, int]]:
    """Its groups of heads, and the shape of one sequence's state."""
    if isinstance(block, Mamba2):
        return block.groups, (block.heads, block.head_size, block.state_size)
    return block.key_heads, (block.value_heads, block.value_size, block.key_size)


def most_requests(setup: Setup) -> int:
    """The run's largest batch. An engine reserves states for that many, and no more."""
    timed = setup.config.bench.batch_sizes if setup.timed else []
    return max([64 if setup.config.suite == "quick" else 320, *timed])


def state_bytes(block: Mamba2 | DeltaRule, ranks: int) -> int:
    """The most that one rank keeps for one request in one layer."""
    groups, (heads, width, size) = _shapes(block)
    channels = heads * width + 2 * groups * size
    return 4 * (heads * width * size + channels * block.taps) // ranks
