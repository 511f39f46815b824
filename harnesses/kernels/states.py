"""What the operators that carry a recurrent state share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import check
from harnesses.kernels.gradients import Backward, differentiable, needs_gradient

CHUNK = 64  # A scan's backward pass takes the chunked form, with this many tokens in each.
_WIDEST_TILE = 128  # Of a state that its Triton kernels can hold in shared memory.


def check_batch(operator: str, batch: StateBatch, state: Tensor | None, x: Tensor) -> None:
    check(f"{operator}: batch", batch.offsets, ("n + 1",), (torch.int32,), beside=x)
    if state is not None and batch.slots is None and len(state) < batch.count:
        raise ValueError(f"{operator}: {batch.count} sequences, but {len(state)} slots of state.")


def check_scan(
    operator: str, batch: StateBatch, state: Tensor | None, values: Tensor, keys: Tensor
) -> None:
    """For a state that sums products of `values[tokens, H, P]` and `keys[tokens, G, N]`."""
    (_, heads, width), (_, groups, size) = values.shape, keys.shape
    shape = "slots", heads, width, size
    check(f"{operator}: state", state, shape, (torch.float32,), beside=values)
    check_batch(operator, batch, state, values)
    if groups == 0 or heads % groups:
        raise ValueError(f"{operator}: {groups} groups do not divide {heads} heads.")
    if state is not None and not state[:1].is_contiguous():
        raise ValueError(f"{operator}: a state is updated in place, so a slot must be contiguous.")


def suits_tensor_cores(values: Tensor, keys: Tensor) -> bool:
    """For a backward pass. They would cost float32 its precision, and a state may overflow FP16."""
    fits = max(values.shape[2], keys.shape[2]) <= _WIDEST_TILE
    return values.is_cuda and values.dtype == torch.bfloat16 and fits


def chunk_decays(rate: Tensor, owner: Tensor, carrier: Tensor) -> tuple[Tensor, Tensor]:
    """What a chunk's token i still sees of token j, [i, j, H], and of the state, [i, H, 1].

    `rate[tokens, H]` is the decays' logarithm, and `carrier` owns the state before the chunk.
    Nothing passes from one owner to another.
    """
    total = rate.double().cumsum(0)  # Its differences cancel, which float32 would not survive.
    apart = ~(owner[:, None] == owner).tril()[..., None]
    decay = (total[:, None] - total).to(rate.dtype).masked_fill(apart, -torch.inf).exp()
    return decay, (total.exp().to(rate.dtype) * (owner == carrier)[:, None])[..., None]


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
