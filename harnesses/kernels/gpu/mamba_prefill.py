"""Mamba2's scan of long sequences on Hopper, with the bits of the general kernel.

The recurrence is four float32 operations for each value of the state and token, so four warps do
nothing else. Four more widen the inputs ahead of them, and four finish the sums behind them.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.claims import claim, queue
from harnesses.kernels.gpu.exp import accurate_exp, softplus
from harnesses.kernels.gpu.hopper import at, barriers, on_hopper, signal, wait, wait_for_reuse
from harnesses.kernels.gpu.launch import ceil_div, launch
from harnesses.kernels.gpu.tree import tree_sum

ROWS, SIZE = gl.constexpr(32), gl.constexpr(128)  # Of a head's state, in one program.
TOKENS = gl.constexpr(8)  # In one turn. The code of sixteen overflows the instruction cache.
STAGES = gl.constexpr(2)

_HELD = gl.constexpr(gl.BlockedLayout([2, 16], [16, 2], [1, 4], [1, 0]))  # [ROWS, SIZE]
_PARTS = gl.constexpr(8)  # Threads that share a row of the state.
_NARROW = gl.constexpr(gl.BlockedLayout([2, 1], [16, 2], [1, 4], [0, 1]))  # [ROWS, TOKENS]
_WIDE = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))  # [TOKENS, SIZE]
_BLOCK = 512


@triton.jit(do_not_specialize=["count"])
def _steps(
    out: tl.tensor,
    dt: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    count: tl.tensor,
    dt_row: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """[tokens, heads, 2]: each step, and its decay."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head, inside = index % HEADS, index < count
    given = tl.load(dt + index // HEADS * dt_row + head, inside, 0.0).to(tl.float32)
    step = softplus(given + tl.load(dt_bias + head).to(tl.float32))
    rate = -accurate_exp(tl.load(a_log + head).to(tl.float32))
    tl.store(out + 2 * index, step, inside)
    tl.store(out + 2 * index + 1, accurate_exp(rate * step), inside)


@gluon.jit
def _rows(stream: tl.tuple, first: gl.tensor, time: gl.tensor) -> gl.tensor:
    """A stream is a pointer to a sequence's first row, and the stride of its rows."""
    return stream[0] + gl.cast(first, gl.int64) * stream[1] + time * stream[1]


@gluon.jit
def _narrow() -> tl.tuple:
    p = gl.arange(0, ROWS, gl.SliceLayout(1, _NARROW))[:, None]
    return p, gl.arange(0, TOKENS, gl.SliceLayout(0, _NARROW))[None, :]


@gluon.jit
def _fetch(streams: tl.tuple, first: gl.tensor, length: gl.tensor) -> tl.tuple:
    """A token past the end makes h into h × 1 + -0, which keeps even the sign of a zero."""
    x, steps, b, c = streams
    p, time = _narrow()
    real = time < length - first
    step = gl.load(_rows(steps, first, time), real, -1.0)
    decay = gl.load(_rows(steps, first, time) + 1, real, 1.0)
    values = gl.load(_rows(x, first, time) + p, real, 0.0)
    time = gl.arange(0, TOKENS, gl.SliceLayout(1, _WIDE))[:, None]
    n = gl.arange(0, SIZE, gl.SliceLayout(0, _WIDE))[None, :]
    into = gl.load(_rows(b, first, time) + n, time < length - first, 0.0)
    read = gl.load(_rows(c, first, time) + n, time < length - first, 0.0)
    return decay, step, values, into, read


@gluon.jit
def _prepare(inputs: tl.tuple, flow: tl.tuple, streams: tl.tuple) -> None:
    ready, done, length = flow
    coming = _fetch(streams, 0, length)
    for turn in range(gl.cdiv(length, TOKENS)):
        decay, step, values, into, read = coming
        coming = _fetch(streams, (turn + 1) * TOKENS, length)
        wait_for_reuse(done, turn)
        widened = decay, step * values.to(gl.float32), into.to(gl.float32), read.to(gl.float32)
        for index in gl.static_range(4):
            at(inputs[index], turn).store(widened[index])
        signal(ready, turn)


@gluon.jit
def _advance(
    h: gl.tensor, inputs: tl.tuple, turn: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> tl.tuple:
    """The state after `COUNT` tokens, and for each token the threads' parts of the sums."""
    if COUNT == 1:
        decay = at(inputs[0], turn).slice(FIRST, 1, 1).load(_HELD)
        scaled = at(inputs[1], turn).slice(FIRST, 1, 1).load(_HELD)
        into = at(inputs[2], turn).slice(FIRST, 1, 0).load(_HELD)
        read = at(inputs[3], turn).slice(FIRST, 1, 0).load(_HELD)
        h = gl.fma(h, decay.broadcast_to(ROWS, SIZE), scaled * into)
        parts = tree_sum((h * read).reshape(ROWS * _PARTS, SIZE // _PARTS))
    else:
        h, earlier = _advance(h, inputs, turn, FIRST, COUNT // 2)
        h, later = _advance(h, inputs, turn, FIRST + COUNT // 2, COUNT // 2)
        parts = gl.join(earlier, later).permute(0, 2, 1).reshape(earlier.shape[0], COUNT)
    return h, parts


@gluon.jit
def _recur(
    h: gl.tensor, inputs: tl.tuple, sums: gl.shared_memory_descriptor, flow: tl.tuple
) -> tl.tuple:
    ready, done, length = flow
    for turn in range(gl.cdiv(length, TOKENS)):
        wait(ready, turn)
        h, parts = _advance(h, inputs, turn, 0, TOKENS)
        at(sums, turn).store(parts.reshape(ROWS, _PARTS, TOKENS))
        signal(done, turn)
    return (h,)


@gluon.jit
def _finish(
    sums: gl.shared_memory_descriptor, flow: tl.tuple, out: tl.tuple, x: tl.tuple, skip: gl.tensor
) -> None:
    ready, done, length = flow
    LAYOUT: gl.constexpr = gl.BlockedLayout([2, _PARTS, 1], [16, 1, 2], [1, 1, 4], [0, 1, 2])
    p, time = _narrow()
    for stage in range(STAGES):
        signal(ready, stage)
    for turn in range(gl.cdiv(length, TOKENS)):
        real = time < length - turn * TOKENS
        values = gl.load(_rows(x, turn * TOKENS, time) + p, real, 0.0)
        wait(done, turn)
        parts = at(sums, turn).load(LAYOUT).permute(0, 2, 1).reshape(ROWS * TOKENS, _PARTS)
        signal(ready, turn)
        total = gl.convert_layout(tree_sum(parts).reshape(ROWS, TOKENS), _NARROW)
        gl.store(_rows(out, turn * TOKENS, time) + p, total + skip * values.to(gl.float32), real)


@gluon.jit
def _ring(SHAPE: gl.constexpr, ORDER: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, ORDER))


@gluon.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["offsets", "slots"])
def _mamba_prefill(
    out: gl.tensor,
    x: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    steps: gl.tensor,
    d: gl.tensor,
    work: tl.tuple,
    offsets: gl.tensor,
    slots: gl.tensor,
    state: gl.tensor,
    capacity: gl.tensor,
    slot_stride: gl.tensor,
    HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    GROUPS: gl.constexpr,
) -> None:
    """`x`, `b` and `c` come with their first two strides."""
    across: gl.constexpr = WIDTH // ROWS
    sequence, part = claim(work, across * HEADS)
    head, top = part // across, part % across * ROWS
    group = head // (HEADS // GROUPS)
    slot = sequence if slots is None else gl.load(slots + sequence)
    start = gl.load(offsets + sequence)
    length = gl.load(offsets + sequence + 1) - start
    if (slot < 0) | (length <= 0):
        return
    h = gl.zeros((ROWS, SIZE), gl.float32, _HELD)
    if state is not None:
        if slot >= capacity:
            return
        p = top + gl.arange(0, ROWS, gl.SliceLayout(1, _HELD))[:, None]
        n = gl.arange(0, SIZE, gl.SliceLayout(0, _HELD))[None, :]
        state += slot.to(gl.int64) * slot_stride + (head * WIDTH + p) * SIZE + n
        h = gl.load(state)

    row = start.to(gl.int64)
    streams = (
        (x[0] + row * x[1] + head * x[2] + top, x[1]),
        (steps + (row * HEADS + head) * 2, gl.to_tensor(HEADS * 2)),
        (b[0] + row * b[1] + group * b[2], b[1]),
        (c[0] + row * c[1] + group * c[2], c[1]),
    )
    results = out + (row * HEADS + head) * WIDTH + top, gl.to_tensor(HEADS * WIDTH)
    inputs = (
        _ring((STAGES, 1, TOKENS), (1, 0)),
        _ring((STAGES, ROWS, TOKENS), (0, 1)),
        _ring((STAGES, TOKENS, SIZE), (1, 0)),
        _ring((STAGES, TOKENS, SIZE), (1, 0)),
    )
    sums = _ring((STAGES, ROWS, _PARTS, TOKENS), (0, 1, 2))
    # A stage is ready once its inputs are written and its last sums have been read.
    flow = barriers(STAGES, 2), barriers(STAGES, 1), length
    skip = gl.load(d + head).to(gl.float32)
    (h,) = gl.warp_specialize(
        [
            (_recur, (h, inputs, sums, flow)),
            (_prepare, (inputs, flow, streams)),
            (_finish, (sums, flow, results, streams[0], skip)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[48, 48],
    )
    if state is not None:
        gl.store(state, h)


def suits(x: torch.Tensor, b: torch.Tensor, batch: StateBatch) -> bool:
    """Whether the shapes are Mamba2's usual ones, and the batch is more than a decode step."""
    fits = x.shape[2] % ROWS.value == 0 and b.shape[2] == SIZE.value
    return fits and len(x) > 2 * batch.count and on_hopper(x)


def mamba_prefill(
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
    (_, heads, width), count = x.shape, dt.numel()
    out, steps = x.new_zeros(x.shape), x.new_empty((count, 2), dtype=torch.float32)
    arguments = steps, dt, a_log, dt_bias, count, dt.stride(0), heads, _BLOCK
    launch(_steps, ceil_div(count, _BLOCK), *arguments)
    launch(
        _mamba_prefill,
        batch.count * heads * width // ROWS.value,
        out,
        *((it, *it.stride()[:2]) for it in (x, b, c)),
        *(steps, d, queue(batch.offsets), batch.offsets, batch.slots, state),
        *((0, 0) if state is None else (len(state), state.stride(0))),
        *(heads, width, b.shape[1]),
        maxnreg=80,  # On average, so that an SM holds two programs.
    )
    return out
