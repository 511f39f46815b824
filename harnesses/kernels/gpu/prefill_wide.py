"""The reducer of `attention_prefill` for heads of several pieces.

Two pieces of values fill its registers, so its queries stay in shared memory, and earlier KV splits
wait in global memory. In latent attention both reducers have the same rows and half of the values,
and the first posts its softmax to the second.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from harnesses.kernels.gpu import prefill_softmax as softmax
from harnesses.kernels.gpu.hopper import at, barriers, mma, signal, wait, wait_for_reuse
from harnesses.kernels.gpu.online_softmax import SPAN
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS, PIECE
from harnesses.kernels.gpu.prefill_softmax import BY_ROW

SCRATCH = gl.constexpr(2 * HALF * PIECE)  # The floats of one reducer.
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, mma(PIECE), 2))


@gluon.jit
def mailbox(DTYPE: gl.constexpr) -> tl.tuple:
    """A block's weights; its rows' decays, peaks and totals; and `ready` and `free`."""
    weights = gl.allocate_shared_memory(DTYPE, (HALF, KEYS), gl.NVMMASharedLayout(128, 16))
    numbers = gl.allocate_shared_memory(
        gl.float32, (3, HALF), gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    return weights, numbers, barriers(1, 1), barriers(1, 1)


@gluon.jit
def _score(queries: tl.tuple, keys: tl.tuple, block: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    scoring = softmax.zeros(KEYS)
    for piece in gl.static_range(len(keys)):
        left, right = queries[piece].index(WHICH), at(keys[piece], block).permute((1, 0))
        scoring = warpgroup_mma(left, right, scoring, use_acc=piece > 0, is_async=True)
    return warpgroup_mma_wait(0, [scoring])


@gluon.jit
def _mix(
    mixed: tl.tuple,
    decay: gl.tensor,
    rounded: gl.tensor,
    blocks: tl.tuple,
    block: gl.tensor,
    FIRST: gl.constexpr,
) -> tl.tuple:
    """Adds the values in two pieces of the ring, and frees its turn."""
    buffers, ready, free = blocks
    left, right = mixed
    left, right = left * softmax.by_row(decay, left), right * softmax.by_row(decay, right)
    wait(ready, block)
    first = warpgroup_mma(rounded, at(buffers[FIRST], block), left, is_async=True)
    second = warpgroup_mma(rounded, at(buffers[FIRST + 1], block), right, is_async=True)
    left, right, rounded = warpgroup_mma_wait(0, [first, second, rounded])
    signal(free, block)
    return left, right


@gluon.jit
def _reduce_span(
    queries: tl.tuple,
    blocks: tl.tuple,
    block: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    rows: tl.tuple,
    mail: tl.tuple,
    WHICH: gl.constexpr,
) -> tl.tuple:
    """The part of one KV split, and the ring's next turn."""
    buffers, ready, free = blocks
    peak, totals = softmax.floor(), softmax.zeros(KEYS)
    mixed = softmax.zeros(PIECE), softmax.zeros(PIECE)
    for start in range(begin, end, KEYS):
        wait(ready, block)
        scores = _score(queries, buffers, block, WHICH)
        if len(mail) == 0:  # The values have a turn of their own.
            signal(free, block)
            block += 1
        peak, totals, decay, weights = softmax.weigh(scores, peak, totals, start, rows)
        rounded = weights.to(queries[0].dtype)
        if len(mail) > 0:
            wait_for_reuse(mail[3], block)
            mail[0].store(rounded)
            mail[1].index(0).store(decay)
            if start + KEYS >= end:
                mail[1].index(1).store(peak)
                mail[1].index(2).store(softmax.add_up(totals))
            signal(mail[2], block)
        mixed = _mix(mixed, decay, gl.convert_layout(rounded, _OPERAND), blocks, block, 0)
        block += 1
    return peak, softmax.add_up(totals), mixed, block


@gluon.jit
def _follow_span(
    blocks: tl.tuple, block: gl.tensor, begin: gl.tensor, end: gl.tensor, mail: tl.tuple
) -> tl.tuple:
    """The same from the mail, whose peaks and totals count only in a split's last block."""
    weights, numbers, ready, free = mail
    peak, total = softmax.floor(), softmax.floor()
    mixed = softmax.zeros(PIECE), softmax.zeros(PIECE)
    for _ in range(begin, end, KEYS):
        wait(ready, block)
        rounded, decay = weights.load(_OPERAND), numbers.index(0).load(BY_ROW)
        peak, total = numbers.index(1).load(BY_ROW), numbers.index(2).load(BY_ROW)
        signal(free, block)
        mixed = _mix(mixed, decay, rounded, blocks, block, 2)
        block += 1
    return peak, total, mixed, block


@gluon.jit
def reduce_keys(
    queries: tl.tuple,
    blocks: tl.tuple,
    block: gl.tensor,
    end: gl.tensor,
    rows: tl.tuple,
    room: tl.tuple,
    WHICH: gl.constexpr,
) -> tl.tuple:
    """The merged part, and the ring's next turn. A thread reads only what it stored itself."""
    scratch, mail = room
    row = gl.arange(0, HALF, gl.SliceLayout(1, mma(PIECE)))[:, None]
    column = gl.arange(0, PIECE, gl.SliceLayout(0, mma(PIECE)))[None, :]
    scratch += (2 * gl.program_id(0) + WHICH) * SCRATCH
    earlier = scratch + row * PIECE + column
    peak = softmax.floor()
    total, left, right = gl.zeros_like(peak), softmax.zeros(PIECE), softmax.zeros(PIECE)
    for begin in range(0, end, SPAN):
        stop = gl.minimum(begin + SPAN, end)
        if WHICH == 1 and len(mail) > 0:
            part = _follow_span(blocks, block, begin, stop, mail)
        else:
            part = _reduce_span(queries, blocks, block, begin, stop, rows, mail, WHICH)
        own_peak, own_total, mixed, block = part
        left, right = mixed
        peak, total, factors = softmax.merge_totals(peak, total, own_peak, own_total)
        if begin > 0:
            left = softmax.merge_values(gl.load(earlier), left, factors)
            right = softmax.merge_values(gl.load(earlier + HALF * PIECE), right, factors)
        if stop < end:
            gl.store(earlier, left)
            gl.store(earlier + HALF * PIECE, right)
    return peak, total, (left, right), block
