"""RoPE. vLLM shares its rotary modules between models, so these take their place."""

from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels


class Rotary(torch.nn.Module):
    """For vLLM's own models, whose queries and keys are [rows, heads × D]."""

    table: Tensor

    def __init__(self, kernels: Kernels, table: Tensor, size: int) -> None:
        super().__init__()
        self.kernels, self.size = kernels, size
        # Of what is no parameter, older releases keep only buffers through a level 2 sleep.
        self.register_buffer("table", table, persistent=False)

    def forward(self, positions: Tensor, *heads: Tensor) -> tuple[Any, ...]:
        return tuple(
            self.kernels.rope(x.unflatten(1, (-1, self.size)), positions, self.table).flatten(1)
            for x in heads
        )


class TransformersRotary(Rotary):
    """For the models that vLLM takes from Transformers, whose heads are [1, heads, rows, D]."""

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Any, None]:  # type: ignore[override]
        def rotate(heads: Tensor) -> Tensor:
            rotated = self.kernels.rope(heads[0].transpose(0, 1), position_ids[0], self.table)
            return rotated.transpose(0, 1)[None]

        return rotate, None
