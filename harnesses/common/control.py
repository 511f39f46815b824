"""The control: a difference planted inside the scoring engine's forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

GAIN = 1 + 2**-4  # At least eight BF16 steps, so rounding cannot swallow it.


@contextmanager
def planted_difference(layer: torch.nn.Module) -> Iterator[None]:
    """Scale every other channel of a layer's output: the next norm would undo a uniform gain."""

    def plant(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        hidden = (output[0] if isinstance(output, tuple) else output).clone()
        hidden[..., ::2] *= GAIN
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    with layer.register_forward_hook(plant):
        yield
