"""The gated delta rule, a token at a time."""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.claims import queue
from harnesses.kernels.gpu.delta_prefill import OPTIONS, ROWS, delta_prefill, suits
from harnesses.kernels.gpu.delta_step import FACTORS, LANES, dot, token_factors, update
from harnesses.kernels.gpu.launch import ceil_div, launch

_ROWS = 8  # Of one head's [V, K] state, held in the registers of one warp.


@triton.jit
def _tiles(rows: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """From pointers to the rows' starts, [rows, 1]."""
    tiles: tl.tuple = ()
    for first in tl.static_range(0, SIZE, LANES):
        n = first + tl.arange(0, LANES)[None, :]
        tiles += (tl.load(rows + n, inside & (n < SIZE), 0.0).to(tl.float32),)
    return tiles


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["offsets", "slots"])
def _delta_rule(
    out: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    factors: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    capacity: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`q`, `k` and `v` come with their first two strides."""
    parts = tl.cdiv(WIDTH, ROWS)
    sequence, head = tl.program_id(0) // (parts * HEADS), tl.program_id(0) // parts % HEADS
    p = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)[:, None]
    # Each row loads its own copy of a key, which then needs no change of layout.
    group, inside = tl.full((ROWS, 1), head // (HEADS // GROUPS), tl.int32), p < WIDTH
    slot = sequence if slots is None else tl.load(slots + sequence)
    start = tl.load(offsets + sequence).to(tl.int64)
    length = tl.load(offsets + sequence + 1) - start
    if (slot < 0) | (length <= 0):
        return
    if state is None:
        h = (tl.zeros((ROWS, LANES), tl.float32),) * ((SIZE + LANES - 1) // LANES)
    else:
        if slot >= capacity:
            return
        state += slot.to(tl.int64) * slot_stride + (head * WIDTH + p) * SIZE
        h = _tiles(state, inside, SIZE)

    for time in range(length):
        row = start + time
        at = factors + (row * HEADS + head) * FACTORS
        own = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
        key = _tiles(k[0] + row * k[1] + group * k[2], inside, SIZE)
        query = _tiles(q[0] + row * q[1] + group * q[2], inside, SIZE)
        values = tl.load(v[0] + row * v[1] + head * v[2] + p, inside, 0.0).to(tl.float32)
        h = update(h, key, dot(h, key), values, own)
        tl.store(out + (row * HEADS + head) * WIDTH + p, dot(h, query) * own[3], inside)

    if state is not None:
        for tile in tl.static_range(len(h)):
            n = tile * LANES + tl.arange(0, LANES)[None, :]
            tl.store(state + n, h[tile], inside & (n < SIZE))


def delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    batch: StateBatch,
    state: torch.Tensor | None,
) -> torch.Tensor:
    """One program carries some rows of one head's state through one sequence.

    A slot outside the state makes its sequence padding: refusing it would need the host.
    """
    (_, heads, width), (_, groups, size) = v.shape, k.shape
    kernel, rows = _delta_rule, _ROWS
    options: dict[str, object] = {"num_warps": 1}
    if suits(v, k, batch):
        kernel, rows, options = delta_prefill, ROWS, {**OPTIONS, "work": queue(batch.offsets)}
    out = v.new_zeros(v.shape)
    launch(
        kernel,
        batch.count * heads * ceil_div(width, rows),
        out,
        *((it, *it.stride()[:2]) for it in (q, k, v)),
        *(token_factors(q, k, a, b, a_log, dt_bias), batch.offsets, batch.slots, state),
        *((0, 0) if state is None else (len(state), state.stride(0))),
        *(heads, width, groups, size, rows),
        **options,
    )
    return out
