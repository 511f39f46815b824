"""Checks shared by the operators that carry a recurrent state."""

import torch
from torch import Tensor

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import check


def check_batch(operator: str, batch: StateBatch, state: Tensor | None, x: Tensor) -> None:
    check(f"{operator}: batch", batch.offsets, ("n + 1",), (torch.int32,), beside=x)
    if state is not None and batch.slots is None and len(state) < batch.count:
        raise ValueError(f"{operator}: {batch.count} sequences, but {len(state)} slots of state.")


def resumes(batch: StateBatch, state: Tensor | None, *inputs: Tensor | None) -> bool:
    """Whether a pass that records gradients starts from a state that is not zero."""
    if state is None or not torch.is_grad_enabled():
        return False
    if not any(tensor is not None and tensor.requires_grad for tensor in inputs):
        return False
    slots = batch.slots
    return bool(state[slice(batch.count) if slots is None else slots[slots >= 0]].any())


def check_backward(operator: str, resumed: bool) -> None:
    if resumed:
        raise ValueError(f"{operator}: a cached state has no backward pass. Train without a cache.")
