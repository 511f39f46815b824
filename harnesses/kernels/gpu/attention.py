"""Causal grouped-query attention: one kernel for decode and prefill, paged or packed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.launch import launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum


class Tile(NamedTuple):
    """A tile's rows are (query, head) pairs of one sequence that share a key head."""

    rows: int
    warps: int
    stages: int


DECODE_TILE = Tile(16, 4, 3)
PAGED_DECODE_TILE = Tile(16, 4, 5)  # looking up the pages takes two stages of its own
PREFILL_TILE = Tile(64, 4, 2)
WIDE_TILE = Tile(16, 4, 2)  # for float32, or heads wider than 128
# Keys a block, by the bytes of an element. Unlike the tiles, part of the rounding contract.
KEY_BLOCK = {2: 64, 4: 32}

_SEARCH = tl.constexpr(256)


def choose_tile(most_rows: int, width: int, itemsize: int, paged: bool) -> Tile:
    if itemsize == 4 or width > 128:
        return WIDE_TILE
    if most_rows > DECODE_TILE.rows:
        return PREFILL_TILE
    return PAGED_DECODE_TILE if paged else DECODE_TILE


@triton.jit
def find_sequence(
    query_offsets: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """The sequence that owns a tile, and the tile's place within it.

    Sequence i starts at tile `query_offsets[i] * GROUP // BLOCK_M + i`. That wastes at most one
    tile a sequence and needs no running total. A tile before them all gets a negative place.
    """
    sequence = 0
    for start in range(1, sequences, _SEARCH):
        index = start + tl.arange(0, _SEARCH)
        first = tl.load(query_offsets + index, index < sequences, 0) * GROUP // BLOCK_M + index
        sequence += tl.sum(((index < sequences) & (first <= tile)).to(tl.int32))
    return sequence, tile - (tl.load(query_offsets + sequence) * GROUP // BLOCK_M + sequence)


@triton.jit
def _fold_keys(
    state: tl.tuple,
    queries: tl.tensor,
    position: tl.tensor,
    cache: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Online softmax over keys `begin:end`. A block that a row cannot see leaves it unchanged."""
    peak, lanes, mixed = state
    k, v, pages, k_page_stride, k_stride, v_page_stride, v_stride = cache
    column = tl.arange(0, queries.shape[1])[None, :]
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        present = key < end if MASKED else tl.full((BLOCK_N,), True, tl.int1)
        if PAGE:
            if PAGE % BLOCK_N == 0:
                page = tl.load(pages + start // PAGE).to(tl.int64)
            else:
                page = tl.load(pages + key // PAGE, present, 0).to(tl.int64)
            slot = (key % PAGE).to(tl.int64)
            k_rows = k + page * k_page_stride + slot * k_stride
            v_rows = v + page * v_page_stride + slot * v_stride
        else:
            k_rows = k + key.to(tl.int64) * k_stride
            v_rows = v + key.to(tl.int64) * v_stride
        inside = present[:, None]
        if queries.shape[1] != WIDTH:
            inside &= column < WIDTH

        keys = tl.load(k_rows[:, None] + column, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if MASKED:
            scores = tl.where(key[None, :] <= position[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)[:, None]
        weights = tl.exp2(scores - new_peak[:, None])
        # One running sum for each place in the block, so that the loop adds across no threads.
        lanes = tl.fma(lanes, decay, weights)
        values = tl.load(v_rows[:, None] + column, inside, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay, input_precision="ieee")
        peak = new_peak
    return peak, lanes, mixed


@triton.jit(
    do_not_specialize=["sequences", "kv_heads", "table_stride"],
    do_not_specialize_on_alignment=["query_offsets", "key_lengths", "key_index"],
)
def _attention(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_offsets: tl.tensor,
    key_lengths: tl.tensor,
    key_index: tl.tensor,
    sequences: tl.tensor,
    kv_heads: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_page_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_page_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    # Backwards, so that a sequence's longest tiles start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = (program % kv_heads).to(tl.int64)
    if ONE_TILE:
        sequence, place = program // kv_heads, 0
    else:
        tile = program // kv_heads
        sequence, place = find_sequence(query_offsets, sequences, tile, GROUP, BLOCK_M)
    first_query = tl.load(query_offsets + sequence)
    count = tl.load(query_offsets + sequence + 1) - first_query
    length = tl.load(key_lengths + sequence)
    first_row = place * BLOCK_M
    if (first_row < 0) | (first_row >= count * GROUP) | (length <= 0):
        return

    row = first_row + tl.arange(0, BLOCK_M)
    position = length - count + row // GROUP
    token = (first_query + row // GROUP).to(tl.int64)[:, None]
    head = (kv_head * GROUP + row % GROUP)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    inside = ((position >= 0) & (position < length))[:, None] & (column < WIDTH)
    queries = tl.load(q + token * q_stride + head * q_head_stride + column, inside, 0.0)

    k += kv_head * k_head_stride
    v += kv_head * v_head_stride
    key_index += sequence.to(tl.int64) * table_stride
    if not PAGE:
        first_key = tl.load(key_index).to(tl.int64)
        k += first_key * k_stride
        v += first_key * v_stride
    cache = (k, v, key_index, k_page_stride, k_stride, v_page_stride, v_stride)

    state = (
        tl.full((BLOCK_M,), float("-inf"), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_N), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
    )
    scale *= LOG2_E
    seen_by_all = 0
    if BLOCK_M > 16:  # Masks cost a short tile less than a second loop would.
        seen_by_all = tl.maximum(length - count + first_row // GROUP + 1, 0) // BLOCK_N * BLOCK_N
        state = _fold_keys(
            state, queries, position, cache, 0, seen_by_all, scale, WIDTH, PAGE, BLOCK_N, False
        )
    end = tl.minimum(length - count + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    _, lanes, mixed = _fold_keys(
        state, queries, position, cache, seen_by_all, end, scale, WIDTH, PAGE, BLOCK_N, True
    )
    result = mixed * tl.div_rn(1.0, tree_sum(lanes))
    tl.store(out + (token * kv_heads * GROUP + head) * WIDTH + column, result, inside)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: AttentionBatch, scale: float
) -> torch.Tensor:
    """Attention whose result for a query and head depends on them and on their keys alone.

    Keys are folded in order, in blocks that start at fixed positions of the sequence, by an online
    softmax in float32. The weights are rounded to the inputs' dtype for their product with the
    values. Their own sum is kept for each place in the block, and added over a fixed tree at the
    end. The quotient is rounded once. Rows of no sequence are zeros.

    Memory past a sequence's keys is never read. A value within them that is not finite can reach
    the earlier queries of its own tile, as 0 × inf.
    """
    tokens, heads, width = q.shape
    out = q.new_zeros(q.shape)
    sequences, kv_heads = batch.key_lengths.shape[0], k.shape[-2]
    if not sequences:
        return out
    if batch.block_table is not None:
        key_index, page = batch.block_table, k.shape[1]
        strides = (*k.stride()[:3], *v.stride()[:3])
    else:
        assert batch.key_offsets is not None
        key_index, page = batch.key_offsets, 0
        strides = (0, *k.stride()[:2], 0, *v.stride()[:2])
    key_index = key_index.contiguous()

    group = heads // kv_heads
    tile = choose_tile(batch.max_queries * group, width, q.itemsize, page > 0)
    one_tile = batch.max_queries * group <= tile.rows
    tiles = sequences if one_tile else tokens * group // tile.rows + sequences
    launch(
        _attention,
        tiles * kv_heads,
        *(out, q, k, v, batch.query_offsets.contiguous(), batch.key_lengths.contiguous()),
        *(key_index, sequences, kv_heads, key_index.stride(0), float(scale)),
        *(q.stride(0), q.stride(1), *strides, group, width, page),
        *(tile.rows, KEY_BLOCK[q.itemsize], max(16, next_power_of_two(width)), one_tile),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
