"""A Transformers model's tensors by checkpoint name, where some may be stored in MXFP8."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels.mxfp8 import Mxfp8Tensor
from harnesses.precision.storage import is_placeholder, lies_in, storage_of
from harnesses.transformers.loading import checkpoint_views


@dataclass(frozen=True)
class View:
    """One tensor of a checkpoint, as a part of the model's own memory."""

    plain: Tensor
    stored: Mxfp8Tensor | None = None
    rows: Tensor | None = None

    def read(self) -> Tensor:
        if self.stored is None:
            return self.plain
        return self.stored.read() if self.rows is None else self.stored.read()[self.rows]

    def write(self, tensor: Tensor) -> None:
        if self.stored is not None:
            self.stored.write(tensor.to(self.plain), self.rows)
        if self.stored is None or not is_placeholder(self.plain):
            self.plain.copy_(tensor)


def stored_views(network: Any) -> dict[str, View]:
    plain = checkpoint_views(network)
    views = {name: View(view) for name, view in plain.items()}
    for parameter in network.parameters():
        if (stored := storage_of(parameter)) is None:
            continue
        names = [name for name, view in plain.items() if lies_in(view, parameter)]
        if len(names) == 1:
            views[names[0]] = View(plain[names[0]], stored)
            continue
        every_row = torch.arange(parameter.shape[1], device=parameter.device)
        for index, name in enumerate(names):  # They lie end to end, expert after expert.
            rows = len(plain[name])
            expert, first = divmod(index * rows, parameter.shape[1])
            views[name] = View(plain[name], stored[expert], every_row[first : first + rows])
    return views
