"""The short convolution in front of a Mamba scan."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two

_ROWS, _COLUMNS = 16, 64


@triton.jit
def _recall(
    x: tl.tensor,
    state: tl.tensor,
    time: tl.tensor,
    inside: tl.tensor,
    stride: tl.tensor,
    age_stride: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """The inputs at times counted from the first new row. Earlier ones come from the state."""
    inputs = tl.load(x + time * stride, inside & (time >= 0), 0.0).to(tl.float32)
    if state is not None:
        earlier = tl.load(state + (KEPT + time) * age_stride, inside & (time < 0), 0.0)
        inputs = tl.where(time < 0, earlier.to(tl.float32), inputs)
    return inputs


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["offsets", "slots"])
def _causal_conv(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    stride: tl.tensor,
    capacity: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    age_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(CHANNELS, COLUMNS)
    sequence = tl.program_id(0) // across
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    used = channel < CHANNELS
    slot = sequence if slots is None else tl.load(slots + sequence)
    start = tl.load(offsets + sequence).to(tl.int64)
    length = tl.where(slot < 0, 0, tl.load(offsets + sequence + 1) - start)
    x += start * stride + channel
    out += start * CHANNELS + channel
    if state is not None:
        length = tl.where(slot < capacity, length, 0)
        state += slot.to(tl.int64) * slot_stride + channel * channel_stride

    for first in range(0, length, ROWS):
        time = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (time < length) & used
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, used, 0.0).to(tl.float32)
        for tap in tl.static_range(WINDOW):
            inputs = _recall(x, state, time - (WINDOW - 1 - tap), inside, stride, age_stride, KEPT)
            total += inputs * tl.load(weight + channel * WINDOW + tap, used, 0.0).to(tl.float32)
        tl.store(out + time * CHANNELS, tl.div_rn(total, 1.0 + accurate_exp(-total)), inside)

    if state is not None:
        entry = tl.arange(0, BLOCK_KEPT)[:, None]
        moving = (entry < KEPT) & used & (length > 0)
        latest = _recall(x, state, length - KEPT + entry, moving, stride, age_stride, KEPT)
        tl.debug_barrier()  # Other threads read the entries that this one overwrites.
        tl.store(state + entry * age_stride, latest, moving)


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    batch: StateBatch,
    state: torch.Tensor | None,
) -> torch.Tensor:
    """One program walks some channels of one sequence, and then moves their state on.

    A slot outside the state makes its sequence padding: refusing it would need the host.
    """
    channels, window = weight.shape
    out = x.new_zeros(x.shape)
    capacity, _, kept = (0, 0, 0) if state is None else state.shape
    launch(
        _causal_conv,
        batch.count * ceil_div(channels, _COLUMNS),
        *(out, x, weight, bias, batch.offsets, batch.slots, state, x.stride(0), capacity),
        *((0, 0, 0) if state is None else state.stride()),
        *(channels, window, kept, next_power_of_two(kept), _ROWS, _COLUMNS),
    )
    return out
