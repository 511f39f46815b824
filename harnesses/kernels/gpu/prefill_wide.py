"""The reducer of `attention_prefill` for heads of several pieces.

Two pieces of values fill its registers, so its queries stay in shared memory, and earlier KV splits
wait in global memory. In latent attention both reducers have the same rows, and half of the values.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from harnesses.kernels.gpu import prefill_softmax as softmax
from harnesses.kernels.gpu.hopper import at, signal, wait
from harnesses.kernels.gpu.online_softmax import SPAN
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS, PIECE
from harnesses.kernels.gpu.prefill_softmax import mma

SCRATCH = gl.constexpr(2 * HALF * PIECE)  # The floats of one reducer.


@gluon.jit
def _score(queries: tl.tuple, keys: tl.tuple, block: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    scoring = softmax.zeros(KEYS)
    for piece in gl.static_range(len(keys)):
        left, right = queries[piece].index(WHICH), at(keys[piece], block).permute((1, 0))
        scoring = warpgroup_mma(left, right, scoring, use_acc=piece > 0, is_async=True)
    return warpgroup_mma_wait(0, [scoring])


@gluon.jit
def _reduce_span(
    queries: tl.tuple,
    blocks: tl.tuple,
    block: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    rows: tl.tuple,
    WHICH: gl.constexpr,
) -> tl.tuple:
    """The part of one KV split, and the ring's next turn."""
    buffers, ready, free = blocks
    LATENT: gl.constexpr = len(buffers) > 2
    FIRST: gl.constexpr = 2 * WHICH if LATENT else 0
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma(PIECE), 2)
    peak, totals = softmax.floor(), softmax.zeros(KEYS)
    left, right = softmax.zeros(PIECE), softmax.zeros(PIECE)
    for start in range(begin, end, KEYS):
        wait(ready, block)
        scores = _score(queries, buffers, block, 0 if LATENT else WHICH)
        if not LATENT:
            signal(free, block)
            block += 1
        peak, totals, decay, weights = softmax.weigh(scores, peak, totals, start, rows)
        rounded = gl.convert_layout(weights.to(queries[0].dtype), OPERAND)
        left, right = left * softmax.by_row(decay, left), right * softmax.by_row(decay, right)
        if not LATENT:
            wait(ready, block)
        first = warpgroup_mma(rounded, at(buffers[FIRST], block), left, is_async=True)
        second = warpgroup_mma(rounded, at(buffers[FIRST + 1], block), right, is_async=True)
        left, right, rounded = warpgroup_mma_wait(0, [first, second, rounded])
        signal(free, block)
        block += 1
    return peak, softmax.add_up(totals), left, right, block


@gluon.jit
def reduce_keys(
    queries: tl.tuple,
    blocks: tl.tuple,
    block: gl.tensor,
    end: gl.tensor,
    rows: tl.tuple,
    scratch: gl.tensor,
    WHICH: gl.constexpr,
) -> tl.tuple:
    """The merged part, and the ring's next turn. A thread reads only what it stored itself."""
    row = gl.arange(0, HALF, gl.SliceLayout(1, mma(PIECE)))[:, None]
    column = gl.arange(0, PIECE, gl.SliceLayout(0, mma(PIECE)))[None, :]
    scratch += (2 * gl.program_id(0) + WHICH) * SCRATCH
    earlier = scratch + row * PIECE + column
    peak = softmax.floor()
    total, left, right = gl.zeros_like(peak), softmax.zeros(PIECE), softmax.zeros(PIECE)
    for begin in range(0, end, SPAN):
        stop = gl.minimum(begin + SPAN, end)
        own_peak, own_total, left, right, block = _reduce_span(
            queries, blocks, block, begin, stop, rows, WHICH
        )
        peak, total, factors = softmax.merge_totals(peak, total, own_peak, own_total)
        if begin > 0:
            left = softmax.merge_values(gl.load(earlier), left, factors)
            right = softmax.merge_values(gl.load(earlier + HALF * PIECE), right, factors)
        if stop < end:
            gl.store(earlier, left)
            gl.store(earlier + HALF * PIECE, right)
    return peak, total, (left, right), block
