"""Mamba2's selective scan, a token at a time."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.exp import accurate_exp, softplus
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.mamba_prefill import mamba_prefill, suits
from harnesses.kernels.gpu.tree import tree_sum

_ROWS = 8  # Of one head's [P, N] state, held in the registers of one warp.


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["offsets", "slots"])
def _mamba_scan(
    out: tl.tensor,
    x: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a_log: tl.tensor,
    d: tl.tensor,
    dt_bias: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    dt_row: tl.tensor,
    b_row: tl.tensor,
    b_group: tl.tensor,
    c_row: tl.tensor,
    c_group: tl.tensor,
    capacity: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    parts = tl.cdiv(WIDTH, ROWS)
    sequence, head = tl.program_id(0) // (parts * HEADS), tl.program_id(0) // parts % HEADS
    group = head // (HEADS // GROUPS)
    p = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.arange(0, BLOCK)[None, :]
    slot = sequence if slots is None else tl.load(slots + sequence)
    start = tl.load(offsets + sequence).to(tl.int64)
    length = tl.where(slot < 0, 0, tl.load(offsets + sequence + 1) - start)

    h = tl.zeros((ROWS, BLOCK), tl.float32)
    if state is not None:
        length = tl.where(slot < capacity, length, 0)
        state += slot.to(tl.int64) * slot_stride + (head * WIDTH + p) * SIZE + n
        held = (p < WIDTH) & (n < SIZE) & (length > 0)
        h = tl.load(state, held, 0.0)
    rate = -accurate_exp(tl.load(a_log + head).to(tl.float32))
    skip, shift = tl.load(d + head).to(tl.float32), tl.load(dt_bias + head).to(tl.float32)

    for time in range(length):
        row = start + time
        step = softplus(tl.load(dt + row * dt_row + head).to(tl.float32) + shift)
        values = tl.load(x + row * x_row + head * x_head + p, p < WIDTH, 0.0).to(tl.float32)
        into = tl.load(b + row * b_row + group * b_group + n, n < SIZE, 0.0).to(tl.float32)
        read = tl.load(c + row * c_row + group * c_group + n, n < SIZE, 0.0).to(tl.float32)
        h = tl.fma(h, accurate_exp(rate * step), step * values * into)
        result = tree_sum(h * read) + skip * values
        tl.store(out + (row * HEADS + head) * WIDTH + p, result, p < WIDTH)

    if state is not None:
        tl.store(state, h, held)


def mamba_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    a_log: torch.Tensor,
    d: torch.Tensor,
    dt_bias: torch.Tensor,
    batch: StateBatch,
    state: torch.Tensor | None,
) -> torch.Tensor:
    """One program carries some rows of one head's state through one sequence.

    A slot outside the state makes its sequence padding: refusing it would need the host.
    """
    if suits(x, b, batch):
        return mamba_prefill(x, dt, b, c, a_log, d, dt_bias, batch, state)
    (_, heads, width), (_, groups, size) = x.shape, b.shape
    out = x.new_zeros(x.shape)
    launch(
        _mamba_scan,
        batch.count * heads * ceil_div(width, _ROWS),
        *(out, x, dt, b, c, a_log, d, dt_bias, batch.offsets, batch.slots, state),
        *(*x.stride()[:2], dt.stride(0), *b.stride()[:2], *c.stride()[:2]),
        *((0, 0) if state is None else (len(state), state.stride(0))),
        *(heads, width, groups, size, _ROWS, next_power_of_two(size)),
        num_warps=1,
    )
    return out
