"""The gated delta rule for long sequences on Hopper, with the bits of the general kernel.

A token's update waits for a sum over a row of the state, so a row stays within one warp. The
inputs of a turn are fetched during the turn before it, and widened once for all warps.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.claims import claim
from harnesses.kernels.gpu.delta_step import FACTORS, LANES, dot, update
from harnesses.kernels.gpu.hopper import on_hopper

ROWS, _WARPS = 32, 4  # Of one program.
# With fewer registers, the compiler puts each load just before its use.
OPTIONS = {"num_warps": _WARPS, "maxnreg": 255}
TOKENS = gl.constexpr(8)  # In one turn. Many more would overflow the instruction cache.

_SIZE = 128
# Of a tile [ROWS, LANES]. Neighbouring threads read the same part of a key, which is one access.
_HELD = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [_WARPS, 1], [0, 1]))
_RESULT = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [_WARPS, 1], [0, 1]))  # [ROWS, 1]


@gluon.jit
def _fetch(
    stream: tl.tuple,
    first: gl.tensor,
    length: gl.tensor,
    COLUMNS: gl.constexpr,
    LEADING: gl.constexpr = 0.0,
    OTHERS: gl.constexpr = 0.0,
) -> gl.tensor:
    """A turn's rows of a stream, which is a pointer to a sequence's first row and a stride.

    A row past the end is `LEADING`, and then `OTHERS`.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, (COLUMNS + 31) // 32], [1, 32], [4, 1], [1, 0])
    time = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    rows = stream[0] + gl.cast(first, gl.int64) * stream[1] + time * stream[1]
    return gl.load(rows + column, time < length - first, gl.where(column == 0, LEADING, OTHERS))


@gluon.jit
def _fetch_turn(
    streams: tl.tuple, first: gl.tensor, length: gl.tensor, ROWS: gl.constexpr, SIZE: gl.constexpr
) -> tl.tuple:
    """A token past the end makes h into -0 + h × 1, which keeps even the sign of a zero."""
    q, k, v, factors = streams
    return (
        _fetch(q, first, length, SIZE),
        _fetch(k, first, length, SIZE),
        _fetch(v, first, length, ROWS, -1.0, -1.0),
        _fetch(factors, first, length, FACTORS, 1.0),
    )


@gluon.jit
def _buffer(COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.allocate_shared_memory(gl.float32, (TOKENS, COLUMNS), LAYOUT)


@gluon.jit
def _tiles(
    buffer: gl.shared_memory_descriptor, TIME: gl.constexpr, COLUMNS: gl.constexpr
) -> tl.tuple:
    tiles: tl.tuple = ()
    WHOLE: gl.constexpr = buffer.shape[1]
    for first in gl.static_range(0, WHOLE, COLUMNS):
        tiles += (buffer.slice(TIME, 1, 0).slice(first, COLUMNS, 1).load(_HELD),)
    return tiles


@gluon.jit
def _turn(h: tl.tuple, buffers: tl.tuple) -> tl.tuple:
    """The state after a turn, and each of its tokens' results.

    Shuffles keep their order, so those that the next token waits for come before a result's.
    """
    q, k, v, factors = buffers
    key = _tiles(k, 0, LANES)
    recalled = dot(h, key)
    results: tl.tuple = ()
    for time in gl.static_range(TOKENS):
        own, query = _tiles(factors, time, 1), _tiles(q, time, LANES)
        values = v.slice(time, 1, 0).permute((1, 0)).load(_HELD)
        h = update(h, key, gl.convert_layout(recalled, _HELD), values, own)
        if time + 1 < TOKENS:
            key = _tiles(k, time + 1, LANES)
            recalled = dot(h, key)
        total = gl.convert_layout(dot(h, query), _HELD) * own[3]
        results += (gl.convert_layout(total, _RESULT),)
    return h, results


@gluon.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["offsets", "slots"])
def delta_prefill(
    out: gl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    factors: gl.tensor,
    offsets: gl.tensor,
    slots: gl.tensor,
    state: gl.tensor,
    capacity: gl.tensor,
    slot_stride: gl.tensor,
    HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    GROUPS: gl.constexpr,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    work: tl.tuple,
) -> None:
    """It takes the general kernel's arguments, and a `queue`."""
    parts: gl.constexpr = WIDTH // ROWS
    sequence, part = claim(work, parts * HEADS)
    head, top = part // parts, part % parts * ROWS
    group = head // (HEADS // GROUPS)
    p = top + gl.arange(0, ROWS, gl.SliceLayout(1, _HELD))[:, None]
    n = gl.arange(0, LANES, gl.SliceLayout(0, _HELD))[None, :]
    slot = sequence if slots is None else gl.load(slots + sequence)
    start = gl.load(offsets + sequence)
    length = gl.load(offsets + sequence + 1) - start
    if (slot < 0) | (length <= 0):
        return
    if state is not None:
        if slot >= capacity:
            return
        state += slot.to(gl.int64) * slot_stride + (head * WIDTH + p) * SIZE + n
    h: tl.tuple = ()
    for tile in gl.static_range(SIZE // LANES):
        if state is None:
            h += (gl.zeros((ROWS, LANES), gl.float32, _HELD),)
        else:
            h += (gl.load(state + tile * LANES),)

    row = start.to(gl.int64)
    streams = (
        (q[0] + row * q[1] + group * q[2], q[1]),
        (k[0] + row * k[1] + group * k[2], k[1]),
        (v[0] + row * v[1] + head * v[2] + top, v[1]),
        (factors + (row * HEADS + head) * FACTORS, gl.to_tensor(HEADS * FACTORS)),
    )
    buffers = _buffer(SIZE), _buffer(SIZE), _buffer(ROWS), _buffer(FACTORS)
    coming = _fetch_turn(streams, 0, length, ROWS, SIZE)
    for first in range(0, length, TOKENS):
        for index in gl.static_range(len(buffers)):
            buffers[index].store(coming[index].to(gl.float32))
        coming = _fetch_turn(streams, first + TOKENS, length, ROWS, SIZE)
        h, results = _turn(h, buffers)
        at = out + ((row + first) * HEADS + head) * WIDTH + gl.convert_layout(p, _RESULT)
        for time in gl.static_range(TOKENS):
            gl.store(at + time * HEADS * WIDTH, results[time], time < length - first)

    if state is not None:
        for tile in gl.static_range(len(h)):
            gl.store(state + tile * LANES, h[tile])


def suits(v: torch.Tensor, k: torch.Tensor, batch: StateBatch) -> bool:
    """Whether the shapes are the usual ones, and the batch is more than a decode step."""
    fits = v.shape[2] % ROWS == 0 and k.shape[2] == _SIZE
    return fits and len(v) > 2 * batch.count and on_hopper(v)
