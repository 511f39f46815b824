"""The reducer of `attention_prefill` for heads of one piece, whose queries fit in registers.

It computes a block's softmax while the tensor cores add the previous block's values.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from harnesses.kernels.gpu import prefill_softmax as softmax
from harnesses.kernels.gpu.hopper import at, mma, signal, wait
from harnesses.kernels.gpu.online_softmax import SPAN
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS


@gluon.jit
def _score(queries: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.base_value:
    unused = softmax.zeros(KEYS)
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _reduce_span(
    queries: gl.tensor,
    blocks: tl.tuple,
    block: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    rows: tl.tuple,
) -> tl.tuple:
    """The part of one KV split, and the ring's next turn."""
    buffers, ready, free = blocks
    keys, values = buffers
    WIDTH: gl.constexpr = queries.shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma(WIDTH), 2)
    peak, totals, mixed = softmax.floor(), softmax.zeros(KEYS), softmax.zeros(WIDTH)
    wait(ready, block)
    scores = warpgroup_mma_wait(0, [_score(queries, at(keys, block))])
    peak, totals, decay, weights = softmax.weigh(scores, peak, totals, begin, rows)
    wait(ready, block + (begin + KEYS < end))
    for start in range(begin + KEYS, end, KEYS):
        rounded = gl.convert_layout(weights.to(queries.dtype), OPERAND)
        scoring = _score(queries, at(keys, block + 1))
        mixing = warpgroup_mma(rounded, at(values, block), mixed, is_async=True)
        scores = warpgroup_mma_wait(1, [scoring])
        peak, totals, decay, weights = softmax.weigh(scores, peak, totals, start, rows)
        # Without a wait here, ptxas moves the one for the matmul in front of the softmax.
        wait(ready, block + 1 + (start + KEYS < end))
        mixed, rounded = warpgroup_mma_wait(0, [mixing, rounded])
        signal(free, block)
        mixed *= softmax.by_row(decay, mixed)
        block += 1
    rounded = gl.convert_layout(weights.to(queries.dtype), OPERAND)
    mixing = warpgroup_mma(rounded, at(values, block), mixed, is_async=True)
    total = softmax.add_up(totals)
    mixed, rounded = warpgroup_mma_wait(0, [mixing, rounded])
    signal(free, block)
    return peak, total, mixed, block + 1


@gluon.jit
def reduce_keys(
    queries: gl.tensor, blocks: tl.tuple, block: gl.tensor, end: gl.tensor, rows: tl.tuple
) -> tl.tuple:
    """The merged part, and the ring's next turn. Earlier splits wait in shared memory."""
    WIDTH: gl.constexpr = queries.shape[1]
    earlier = gl.allocate_shared_memory(
        gl.float32, (HALF, WIDTH), gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    peak = softmax.floor()
    total, mixed = gl.zeros_like(peak), softmax.zeros(WIDTH)
    for begin in range(0, end, SPAN):
        stop = gl.minimum(begin + SPAN, end)
        own_peak, own_total, mixed, block = _reduce_span(queries, blocks, block, begin, stop, rows)
        peak, total, factors = softmax.merge_totals(peak, total, own_peak, own_total)
        if begin > 0:
            mixed = softmax.merge_values(earlier.load(mma(WIDTH)), mixed, factors)
        if stop < end:
            earlier.store(mixed)
    return peak, total, (mixed,), block
