"""The invariant forward pass of a rotary module, which returns a function in place of cosines."""

from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import Kernels
from harnesses.models.architecture import rotary_table


class Rotation:
    """Of one pass. It is no dataclass, because FSDP2 would round the table in one."""

    def __init__(self, kernels: Kernels, positions: Tensor, table: Tensor) -> None:
        self.kernels, self.positions, self.table = kernels, positions, table

    def __call__(self, heads: Tensor) -> Tensor:
        """Of [batch, heads, length, size]."""
        rotated = self.kernels.rope(heads.transpose(1, 2).flatten(0, 1), self.positions, self.table)
        return rotated.unflatten(0, (len(heads), -1)).transpose(1, 2)


class Rotary:
    def __init__(self, kernels: Kernels, config: Any) -> None:
        self.kernels, self.config = kernels, config
        self.tables: dict[tuple[torch.device, str | None], Tensor] = {}

    def forward(
        self, module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Rotation, None]:
        if (key := (x.device, layer_type)) not in self.tables:
            layer = None if layer_type is None else self.config.layer_types.index(layer_type)
            self.tables[key] = rotary_table(self.config, x.device, layer)
        text = position_ids[0] if position_ids.dim() == 3 else position_ids  # M-RoPE's are copies.
        return Rotation(self.kernels, text.expand(x.shape[:2]).flatten(), self.tables[key]), None
