"""What the operators that carry a recurrent state share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import check
from harnesses.kernels.gradients import Backward, differentiable, needs_gradient


def check_batch(operator: str, batch: StateBatch, state: Tensor | None, x: Tensor) -> None:
    check(f"{operator}: batch", batch.offsets, ("n + 1",), (torch.int32,), beside=x)
    if state is not None and batch.slots is None and len(state) < batch.count:
        raise ValueError(f"{operator}: {batch.count} sequences, but {len(state)} slots of state.")


def recurrent(
    forward: Callable[..., Tensor], backward: Backward, state: Tensor | None, *arguments: Any
) -> Tensor:
    """`differentiable`, for a forward pass whose last arguments are a batch and `state`."""
    batch, resumed = arguments[-1], False
    if state is not None and needs_gradient(*arguments):
        slots = slice(batch.count) if batch.slots is None else batch.slots[batch.slots >= 0]
        resumed = bool(state[slots].any())

    def refuse(*_: Any) -> Any:
        name = forward.__name__
        raise ValueError(f"{name}: a cached state has no backward pass. Train without a cache.")

    backward = refuse if resumed else backward
    return differentiable(lambda *given: forward(*given, state), backward, *arguments)
