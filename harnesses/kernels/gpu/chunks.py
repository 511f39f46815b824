"""Chunks of sequences, for the backward passes of the scans.

A stream is a tensor [tokens, heads or groups, width] with its first two strides. `times` is float32
[2, heads, tokens]: each token's step, and the logarithm of the decay since its chunk began. `edges`
holds a state, or its gradient, for each chunk and head.
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import softplus

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.launch import launch
from harnesses.kernels.gpu.ragged import find_sequence, ragged_tiles

CHUNK = tl.constexpr(64)

VARYING = {
    "do_not_specialize": ["sequences", "tokens"],
    "do_not_specialize_on_alignment": ["offsets", "slots"],
}


@triton.jit
def columns(WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))


@triton.jit
def chunk_rows(
    stream: tl.tuple, head: tl.tensor, first: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers to a chunk of one head, and which of them exist."""
    time, column = tl.arange(0, CHUNK)[:, None], columns(WIDTH)[None, :]
    start = stream[0] + first.to(tl.int64) * stream[1] + head * stream[2]
    return start + (time * stream[1] + column), (time < end - first) & (column < WIDTH)


@triton.jit
def edge_of(
    edges: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    p, n = columns(WIDTH)[:, None], columns(SIZE)[None, :]
    return edges + index.to(tl.int64) * WIDTH * SIZE + (p * SIZE + n), (p < WIDTH) & (n < SIZE)


@triton.jit
def load(where: tl.tuple) -> tl.tensor:
    return tl.load(where[0], where[1], 0.0)


@triton.jit
def store(where: tl.tuple, values: tl.tensor) -> None:
    tl.store(where[0], values, where[1])


@triton.jit
def find_chunk(
    offsets: tl.tensor, slots: tl.tensor, sequences: tl.tensor, chunk: tl.tensor
) -> tl.tuple:
    """Its first row, and the end of its sequence. A spare chunk, or one of padding, has no rows."""
    sequence, place = find_sequence(offsets, sequences, chunk, 1, CHUNK)
    slot = sequence if slots is None else tl.load(slots + sequence)
    first, end = tl.load(offsets + sequence) + place * CHUNK, tl.load(offsets + sequence + 1)
    return first, tl.where((place < 0) | (slot < 0), first, end)


@triton.jit
def chunk_times(
    times: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """A chunk's steps, and its logarithmic decay up to each token and in all."""
    row, steps = first + tl.arange(0, CHUNK), times + head.to(tl.int64) * tokens
    decays = steps + HEADS * tokens.to(tl.int64)
    whole = tl.load(decays + tl.minimum(first + CHUNK, end) - 1)
    return tl.load(steps + row, row < end, 0.0), tl.load(decays + tl.minimum(row, end - 1)), whole


@triton.jit(**VARYING)
def _accumulate(
    times: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    first, end = find_chunk(offsets, slots, sequences, tl.program_id(0))
    row, head = first + tl.arange(0, CHUNK)[None, :], columns(HEADS)[:, None].to(tl.int64)
    inside = (row < end) & (head < HEADS)
    so_far = tl.cumsum(tl.load(times + head * tokens + row, inside, 0.0), 1)
    tl.store(
        times + (HEADS + head) * tokens + row,
        so_far * tl.load(rates + head, head < HEADS, 0.0),
        inside,
    )


def count_chunks(batch: StateBatch, tokens: int) -> int:
    return ragged_tiles(tokens, batch.count, CHUNK.value) if batch.count else 0


def find_times(
    dt: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor, batch: StateBatch
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`times`, the slope of each step, and each head's logarithmic decay for a step of 1."""
    tokens, heads = dt.shape
    shifted = (dt.float() + dt_bias).T.contiguous().where(batch.owners(tokens) >= 0, 0)
    times, rates = softplus(shifted).repeat(2, 1, 1), -a_log.float().exp()
    layout = batch.offsets, batch.slots, batch.count, tokens
    launch(_accumulate, count_chunks(batch, tokens), times, rates, *layout, heads)
    return times, shifted.sigmoid(), rates
