"""The short convolution in front of a Mamba scan."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.exp import accurate_exp
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.ragged import find_sequence, ragged_tiles

# Rows and columns that a program takes at once.
PREFILL_TILE, DECODE_TILE = (16, 128), (1, 256)
_PIECE = 128  # Rows of a long sequence for one program.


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


@triton.jit(
    do_not_specialize=["sequences", "capacity"], do_not_specialize_on_alignment=["offsets", "slots"]
)
def _causal_conv(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    stride: tl.tensor,
    sequences: tl.tensor,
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
    PIECE: tl.constexpr,
) -> None:
    across = tl.cdiv(CHANNELS, COLUMNS)
    sequence, piece = tl.program_id(0) // across, 0
    if PIECE:
        sequence, piece = find_sequence(offsets, sequences, sequence, 1, PIECE)
        if piece < 0:
            return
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

    shift = tl.zeros((1, COLUMNS), tl.float32)
    if bias is not None:
        shift += tl.load(bias + channel, used, 0.0).to(tl.float32)
    taps: tl.tuple = ()
    for tap in tl.static_range(WINDOW):
        taps += (tl.load(weight + channel * WINDOW + tap, used, 0.0).to(tl.float32),)
    stop = tl.minimum(length, (piece + 1) * PIECE) if PIECE else length
    for first in range(piece * PIECE, stop, ROWS):
        time = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (time < length) & used
        total = shift
        for tap in tl.static_range(WINDOW):
            inputs = _recall(x, state, time - (WINDOW - 1 - tap), inside, stride, age_stride, KEPT)
            total += inputs * taps[tap]
        tl.store(out + time * CHANNELS, tl.div_rn(total, 1.0 + accurate_exp(-total)), inside)

    if state is not None:
        entry = tl.arange(0, BLOCK_KEPT)[:, None]
        moving = (entry < KEPT) & used & (length > 0) & (piece == 0)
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
    """One program walks some channels of one sequence, or of one piece if sequences are long.

    Only the first piece reads the state, so its program moves the state on.
    A slot outside the state makes its sequence padding: refusing it would need the host.
    """
    channels, window = weight.shape
    out = x.new_zeros(x.shape)
    capacity, _, kept = (0, 0, 0) if state is None else state.shape
    piece = _PIECE * ceil_div(window, _PIECE) if len(x) > 2 * batch.count > 0 else 0
    pieces = ragged_tiles(len(x), batch.count, piece) if piece else batch.count
    rows, columns = PREFILL_TILE if piece else DECODE_TILE
    launch(
        _causal_conv,
        pieces * ceil_div(channels, columns),
        *(out, x, weight, bias, batch.offsets, batch.slots, state),
        *(x.stride(0), batch.count, capacity),
        *((0, 0, 0) if state is None else state.stride()),
        *(channels, window, kept, next_power_of_two(kept), rows, columns, piece),
    )
    return out
