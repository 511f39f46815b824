"""Prefill attention on Hopper, with the arithmetic of `online_softmax` and so the bits of decode.

One program stays on each SM. Four of its warps load, and two groups of four each reduce half of a
tile's rows against the same keys. A group computes a block's softmax while the tensor cores add the
previous block's values.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu import prefill_loader as loader
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.hopper import at, on_hopper, signal, wait
from harnesses.kernels.gpu.launch import MULTIPROCESSORS, launch
from harnesses.kernels.gpu.online_softmax import FLOOR, SPAN
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS, ROWS
from harnesses.kernels.gpu.ragged import ragged_tiles
from harnesses.kernels.gpu.tree import tree_sum


@gluon.constexpr_function
def _mma(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    column = gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]
    return column.broadcast_to(like.shape)


@gluon.jit
def _score(queries: gl.tensor, keys: gl.shared_memory_descriptor) -> gl.base_value:
    unused = gl.zeros((HALF, KEYS), gl.float32, _mma(KEYS))
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor, peak: gl.tensor, totals: gl.tensor, start: gl.tensor, rows: tl.tuple
) -> tl.tuple:
    scale, position, lowest = rows
    scores *= scale
    if start + KEYS - 1 > lowest:
        place = gl.arange(0, KEYS, gl.SliceLayout(0, _mma(KEYS)))[None, :]
        scores = gl.where(place <= (position - start)[:, None], scores, float("-inf"))
    higher = gl.maximum(peak, gl.max(scores, 1))
    decay, weights = gl.exp2(peak - higher), gl.exp2(scores - higher[:, None])
    return higher, gl.fma(totals, _by_row(decay, totals), weights), decay, weights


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
    keys, values, ready, free = blocks
    WIDTH: gl.constexpr = queries.shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _mma(WIDTH), 2)
    peak = gl.full((HALF,), FLOOR, gl.float32, gl.SliceLayout(1, _mma(KEYS)))
    totals = gl.zeros((HALF, KEYS), gl.float32, _mma(KEYS))
    mixed = gl.zeros((HALF, WIDTH), gl.float32, _mma(WIDTH))
    wait(ready, block)
    scores = warpgroup_mma_wait(0, [_score(queries, at(keys, block))])
    peak, totals, decay, weights = _weigh(scores, peak, totals, begin, rows)
    wait(ready, block + (begin + KEYS < end))
    for start in range(begin + KEYS, end, KEYS):
        rounded = gl.convert_layout(weights.to(queries.dtype), OPERAND)
        scoring = _score(queries, at(keys, block + 1))
        mixing = warpgroup_mma(rounded, at(values, block), mixed, is_async=True)
        scores = warpgroup_mma_wait(1, [scoring])
        peak, totals, decay, weights = _weigh(scores, peak, totals, start, rows)
        # Without a wait here, ptxas moves the one for the matmul in front of the softmax.
        wait(ready, block + 1 + (start + KEYS < end))
        mixed, rounded = warpgroup_mma_wait(0, [mixing, rounded])
        signal(free, block)
        mixed *= _by_row(decay, mixed)
        block += 1
    rounded = gl.convert_layout(weights.to(queries.dtype), OPERAND)
    mixing = warpgroup_mma(rounded, at(values, block), mixed, is_async=True)
    total = gl.convert_layout(tree_sum(totals).reshape(HALF), peak.type.layout)
    mixed, rounded = warpgroup_mma_wait(0, [mixing, rounded])
    signal(free, block)
    return peak, total, mixed, block + 1


@gluon.jit
def _reduce_keys(
    queries: gl.tensor, blocks: tl.tuple, block: gl.tensor, end: gl.tensor, rows: tl.tuple
) -> tl.tuple:
    """The rows' results, and the ring's next turn. Earlier splits wait in shared memory."""
    WIDTH: gl.constexpr = queries.shape[1]
    earlier = gl.allocate_shared_memory(
        gl.float32, (HALF, WIDTH), gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    peak = gl.full((HALF,), FLOOR, gl.float32, gl.SliceLayout(1, _mma(KEYS)))
    total, mixed = gl.zeros_like(peak), gl.zeros((HALF, WIDTH), gl.float32, _mma(WIDTH))
    for begin in range(0, end, SPAN):
        stop = gl.minimum(begin + SPAN, end)
        own_peak, own_total, mixed, block = _reduce_span(queries, blocks, block, begin, stop, rows)
        higher = gl.maximum(peak, own_peak)
        old, new = gl.exp2(peak - higher), gl.exp2(own_peak - higher)
        peak, total = higher, gl.fma(total, old, own_total * new)
        if begin > 0:
            mixed = gl.fma(
                earlier.load(_mma(WIDTH)), _by_row(old, mixed), mixed * _by_row(new, mixed)
            )
        if stop < end:
            earlier.store(mixed)
    inverse = gl.where(rows[1] >= 0, gl.div_rn(gl.full_like(total, 1.0), total), 0.0)
    return gl.fma(mixed, _by_row(inverse, mixed), gl.zeros_like(mixed)), block


@gluon.jit
def _reduce_tiles(
    tiles: tl.tuple,
    blocks: tl.tuple,
    out: gl.tensor,
    scale: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    _, halves, _, free = tiles
    WIDTH: gl.constexpr = halves.shape[2]
    STORED: gl.constexpr = loader.coalesced(WIDTH)
    turn, block = gl.cast(0, gl.uint32), gl.cast(0, gl.uint32)
    facts = loader.receive(tiles, turn)
    while facts[0] > 0:
        count, kv_head, first_query, cached, first_row, end = facts
        queries = halves.index(WHICH).load(gl.DotOperandLayout(0, _mma(KEYS), 2))
        signal(free, turn)
        first_row += WHICH * HALF
        position = cached + (first_row + gl.arange(0, HALF, gl.SliceLayout(1, _mma(KEYS)))) // GROUP
        rows = scale, position, cached + first_row // GROUP
        result, block = _reduce_keys(queries, blocks, block, end, rows)

        row = first_row + gl.arange(0, HALF, gl.SliceLayout(1, STORED))[:, None]
        token = (first_query + row // GROUP).to(gl.int64)
        target = out + ((token * KV_HEADS + kv_head) * GROUP + row % GROUP) * WIDTH
        target += gl.arange(0, WIDTH, gl.SliceLayout(0, STORED))[None, :]
        gl.store(target, gl.convert_layout(result.to(queries.dtype), STORED), row < count * GROUP)
        turn += 1
        facts = loader.receive(tiles, turn)


@gluon.jit
def _zero_padding(
    out: gl.tensor, before: gl.tensor, after: gl.tensor, tokens: gl.tensor, SIZE: gl.constexpr
) -> None:
    """This program's share of the tokens outside `before:after`, each of `SIZE` values."""
    index = gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    for spare in range(gl.program_id(0), before + tokens - after, gl.num_programs(0)):
        token = gl.where(spare < before, spare, spare + after - before).to(gl.int64)
        for start in range(0, SIZE, 1024):
            gl.store(out + token * SIZE + start + index, 0.0, start + index < SIZE)


@gluon.jit(
    do_not_specialize=["tokens", "sequences", "items", "table_stride"],
    do_not_specialize_on_alignment=["query_offsets", "key_lengths", "key_index"],
)
def _attention_prefill(
    out: gl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    query_offsets: gl.tensor,
    key_lengths: gl.tensor,
    key_index: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    tokens: gl.tensor,
    items: gl.tensor,
    claimed: gl.tensor,
    scale: gl.tensor,
    K_STRIDES: gl.constexpr,
    V_STRIDES: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """`q` comes with the strides of a token and a head, `k` and `v` with that of a head."""
    before, after = gl.load(query_offsets), gl.load(query_offsets + sequences)
    _zero_padding(out, before, after, tokens, KV_HEADS * GROUP * WIDTH)
    tiles, blocks = loader.allocate(out.dtype.element_ty, WIDTH)
    work, batch = (items, claimed), (query_offsets, key_lengths, key_index, table_stride, sequences)
    scale *= LOG2_E
    gl.warp_specialize(
        [
            (_reduce_tiles, (tiles, blocks, out, scale, KV_HEADS, GROUP, 0)),
            (_reduce_tiles, (tiles, blocks, out, scale, KV_HEADS, GROUP, 1)),
            (
                loader.load,
                (tiles, blocks, work, batch, q, k, v, K_STRIDES, V_STRIDES, KV_HEADS, GROUP, PAGE),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


def suits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: AttentionBatch) -> bool:
    """Whether a sequence may fill a tile, and Triton will see that all rows are aligned."""
    fills = batch.max_queries * (q.shape[1] // k.shape[-2]) > HALF.value
    if not (fills and q.itemsize == 2 and q.shape[2] in (64, 128) and on_hopper(q)):
        return False
    return not any(size % 16 for it in (q, k, v) for size in (it.data_ptr(), *it.stride()[:-1]))


def attention_prefill(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: AttentionBatch,
    scale: float,
    key_index: torch.Tensor,
    page: int,
    strides: list[tuple[int, ...]],
) -> None:
    (tokens, heads, width), kv_heads, sequences = q.shape, k.shape[-2], len(batch.key_lengths)
    items = ragged_tiles(tokens * heads // kv_heads, sequences, ROWS.value) * kv_heads
    launch(
        _attention_prefill,
        min(items, MULTIPROCESSORS),
        *(out, (q, *q.stride()[:2]), (k, k.stride(-2)), (v, v.stride(-2))),
        *(batch.query_offsets, batch.key_lengths, key_index, key_index.stride(0), sequences),
        *(tokens, items, key_index.new_zeros(1), float(scale)),
        *(*strides, kv_heads, heads // kv_heads, width, page),
    )
