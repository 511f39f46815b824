"""The gradients of Mamba2's scan, in the chunked form, which tensor cores can run.

The state is carried forwards and its gradient backwards, and both are stored where chunks meet. All
chunks then run at once. One program owns each sum, so a rerun has the same bits.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.chunks import (
    CHUNK,
    VARYING,
    chunk_rows,
    chunk_times,
    columns,
    count_chunks,
    edge_of,
    find_chunk,
    find_times,
    load,
    store,
)
from harnesses.kernels.gpu.launch import launch


@triton.jit(**VARYING)
def _carry(
    edges: tl.tensor,
    x: tl.tuple,
    b: tl.tuple,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """The state before each chunk or, from the result's gradient and `c`, its gradient after it."""
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    slot = sequence if slots is None else tl.load(slots + sequence)
    chunks = tl.where(slot < 0, 0, tl.cdiv(end - start, CHUNK))
    state = tl.zeros((columns(WIDTH).shape[0], columns(SIZE).shape[0]), tl.float32)
    for turn in range(chunks):
        place = chunks - 1 - turn if BACKWARDS else turn
        first = start + place * CHUNK
        store(
            edge_of(edges, (start // CHUNK + sequence + place) * HEADS + head, WIDTH, SIZE), state
        )
        step, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
        weight = tl.exp(so_far) if BACKWARDS else tl.exp(whole - so_far) * step
        values = load(chunk_rows(x, head, first, end, WIDTH)) * weight[:, None]
        into = load(chunk_rows(b, head // (HEADS // GROUPS), first, end, SIZE))
        state = tl.dot(tl.trans(values.to(into.dtype)), into, state * tl.exp(whole))


@triton.jit(**VARYING)
def _group_gradients(
    grad_c: tl.tensor,
    edges: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    b: tl.tuple,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """Of `c`. That of `b` is its mirror in time: swap `grad` with `x`, and `b` with `c`."""
    chunk, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    first, end = find_chunk(offsets, slots, sequences, chunk)
    if first >= end:
        return
    time, into = tl.arange(0, CHUNK), load(chunk_rows(b, group, first, end, SIZE))
    total = tl.zeros(into.shape, tl.float32)
    for member in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + member
        step, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
        given, values = (
            load(chunk_rows(grad, head, first, end, WIDTH)),
            load(chunk_rows(x, head, first, end, WIDTH)),
        )
        if BACKWARDS:
            within = tl.exp(so_far[None, :] - so_far[:, None]) * step[:, None]
            seen, across = time[:, None] <= time[None, :], tl.exp(whole - so_far) * step
        else:
            within = tl.exp(so_far[:, None] - so_far[None, :]) * step[None, :]
            seen, across = time[:, None] >= time[None, :], tl.exp(so_far)
        slopes = tl.where(seen, tl.dot(given, tl.trans(values)) * within, 0.0)
        total = tl.dot(slopes.to(into.dtype), into, total)
        edge = load(edge_of(edges, chunk * HEADS + head, WIDTH, SIZE))
        total = tl.dot((given * across[:, None]).to(into.dtype), edge, total)
    store(chunk_rows((grad_c, GROUPS * SIZE, SIZE), group, first, end, SIZE), total)


@triton.jit(**VARYING)
def _head_gradients(
    grad_x: tl.tensor,
    shares: tl.tensor,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    d: tl.tensor,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Of `x` and, in `shares`, of each token's step as a factor, its logarithmic decay, and `d`.

    In a square tile, the column's token reads the row's.
    """
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, end = find_chunk(offsets, slots, sequences, chunk)
    if first >= end:
        return
    time, group = tl.arange(0, CHUNK), head // (HEADS // GROUPS)
    step, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
    into, read = (
        load(chunk_rows(b, group, first, end, SIZE)),
        load(chunk_rows(c, group, first, end, SIZE)),
    )
    given, values = (
        load(chunk_rows(grad, head, first, end, WIDTH)),
        load(chunk_rows(x, head, first, end, WIDTH)),
    )
    before = load(edge_of(states, chunk * HEADS + head, WIDTH, SIZE))
    after = load(edge_of(grad_states, chunk * HEADS + head, WIDTH, SIZE))

    # A token's decay scales each path that starts before it, and ends at it or later.
    through = tl.exp(whole) * tl.sum(before.to(tl.float32) * after)
    entering = tl.sum(tl.dot(read, tl.trans(before)) * given, 1) * tl.exp(so_far)
    overlap = tl.dot(into, tl.trans(read)) * tl.exp(so_far[None, :] - so_far[:, None])
    overlap = tl.where(time[:, None] <= time[None, :], overlap, 0.0)
    paths = tl.dot(values, tl.trans(given)) * overlap * step[:, None]
    paths = tl.where(time[:, None] < time[None, :], paths, 0.0)
    of_decay = tl.cumsum(entering + tl.sum(paths, 0) - tl.sum(paths, 1), 0, reverse=True)
    of_input = tl.dot(into, tl.trans(after)) * tl.exp(whole - so_far)[:, None]
    leaving = tl.sum(of_input * values, 1) * step
    of_decay += tl.cumsum(leaving, 0) - leaving + through

    of_input = tl.dot(overlap.to(given.dtype), given, of_input)
    of_x = of_input * step[:, None] + tl.load(d + head).to(tl.float32) * given
    store(chunk_rows((grad_x, HEADS * WIDTH, WIDTH), head, first, end, WIDTH), of_x)
    found = tl.sum(of_input * values, 1), of_decay, tl.sum(given.to(tl.float32) * values, 1)
    for kind in tl.static_range(3):
        own = shares + (kind * HEADS + head).to(tl.int64) * tokens + first
        tl.store(own + time, found[kind], time < end - first)


def mamba_scan_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    a_log: torch.Tensor,
    d: torch.Tensor,
    dt_bias: torch.Tensor,
    batch: StateBatch,
) -> tuple[torch.Tensor, ...]:
    """For 16-bit inputs, to whose dtype the matmuls' operands are rounded."""
    (tokens, heads, width), (_, groups, size) = x.shape, b.shape
    times, slopes, rates = find_times(dt, a_log, dt_bias, batch)
    chunks, layout = count_chunks(batch, tokens), (batch.offsets, batch.slots, batch.count, tokens)

    states, grad_states = (x.new_empty((chunks, heads, width, size)) for _ in range(2))
    grad_x, grad_b, grad_c = (it.new_zeros(it.shape) for it in (x, b, c))
    shares = times.new_zeros((3, heads, tokens))
    given, values, into, read = ((it, *it.stride()[:2]) for it in (grad.contiguous(), x, b, c))
    shared = times, *layout, heads, width, groups, size
    launch(_carry, batch.count * heads, states, values, into, *shared, False)
    launch(_carry, batch.count * heads, grad_states, given, read, *shared, True)
    of_c, of_b = (grad_c, states, given, values, into), (grad_b, grad_states, values, given, read)
    launch(_group_gradients, chunks * groups, *of_c, *shared, False, num_stages=2)
    launch(_group_gradients, chunks * groups, *of_b, *shared, True, num_stages=2)
    of_heads = grad_x, shares, states, grad_states, given, values, into, read, d
    launch(_head_gradients, chunks * heads, *of_heads, *shared)

    of_step, of_decay, of_d = shares
    grad_dt = (of_step + of_decay * rates[:, None]) * slopes
    grad_a_log = (of_decay * times[0]).sum(1) * rates
    return grad_x, grad_dt.T, grad_b, grad_c, grad_a_log, of_d.sum(1), grad_dt.sum(1)
