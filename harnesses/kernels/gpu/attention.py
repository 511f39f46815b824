"""Causal grouped-query attention: one kernel for decode and prefill, paged or packed.

On Hopper, `attention_prefill` takes over the usual prefills without a window, with the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu import attention_pieces as pieces
from harnesses.kernels.gpu import attention_prefill as prefill
from harnesses.kernels.gpu import online_softmax as softmax
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.launch import MULTIPROCESSORS, ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.online_softmax import KEY_BLOCK, SPAN, SPARE
from harnesses.kernels.gpu.ragged import SEARCH, find_sequence, ragged_tiles


class Tile(NamedTuple):
    """A tile's rows are (query, head) pairs of one sequence that share a key head."""

    rows: int
    warps: int
    stages: int


DECODE_TILE = Tile(16, 4, 3)
PREFILL_TILE = Tile(64, 4, 3)
WIDE_TILE = Tile(16, 4, 2)
LATENT_TILE = Tile(16, 8, 2)
RESIDENT = 2 * MULTIPROCESSORS  # programs that run at once


def is_wide(q: torch.Tensor) -> bool:
    """Float32 and heads wider than 128 fit only small tiles."""
    return q.itemsize == 4 or q.shape[2] > 128


def choose_tile(q: torch.Tensor, most_rows: int) -> Tile:
    if q.shape[2] > 256:
        return LATENT_TILE
    if is_wide(q):
        return WIDE_TILE
    return PREFILL_TILE if most_rows > DECODE_TILE.rows else DECODE_TILE


@triton.jit
def _zero_padding(
    out: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    tokens: tl.tensor,
    tile: tl.tensor,
    kv_head: tl.tensor,
    kv_heads: tl.tensor,
    column: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """This tile's share of the tokens outside `before:after`. It saves a launch to clear them."""
    rows, step = (before + tokens - after) * GROUP, tl.num_programs(0) // kv_heads * BLOCK_M
    for first in range(tile * BLOCK_M, rows, step):
        row = first + tl.arange(0, BLOCK_M)[:, None]
        token = row // GROUP + tl.where(row // GROUP < before, 0, after - before)
        target = out + ((token.to(tl.int64) * kv_heads + kv_head) * GROUP + row % GROUP) * WIDTH
        tl.store(target + column, 0.0, (row < rows) & (column < WIDTH))


@triton.jit(
    do_not_specialize=["tokens", "sequences", "each", "spans", "kv_heads", "table_stride"],
    do_not_specialize_on_alignment=["query_offsets", "key_lengths", "key_index"],
)
def _attention(
    out: tl.tensor,
    parts: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    query_offsets: tl.tensor,
    key_lengths: tl.tensor,
    key_index: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    each: tl.tensor,
    spans: tl.tensor,
    kv_heads: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_head_stride: tl.tensor,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """A sequence has `each` tiles, or with 0 as many as it needs.

    With `parts` they all have its first rows, and share out its spans. A `WINDOW` of 0 is
    none. `BLOCK_D` is `V_WIDTH`, padded. Without `v`, the values are the first piece of the keys.
    """
    # Backwards, so that a sequence's longest tiles start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // kv_heads, (program % kv_heads).to(tl.int64)
    if each > 0:
        sequence, place = tile // each, tile % each
    else:
        sequence, place = find_sequence(query_offsets, sequences, tile, GROUP, BLOCK_M)
    first_query, length = tl.load(query_offsets + sequence), tl.load(key_lengths + sequence)
    count = tl.load(query_offsets + sequence + 1) - first_query
    column = tl.arange(0, BLOCK_D)[None, :]
    if parts is None:
        before, after = tl.load(query_offsets), tl.load(query_offsets + sequences)
        _zero_padding(
            out, before, after, tokens, tile, kv_head, kv_heads, column, GROUP, V_WIDTH, BLOCK_M
        )

    first_row = place * BLOCK_M if parts is None else 0
    lowest = length - count + first_row // GROUP
    begin, end = 0, tl.minimum(length - count + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    oldest = 0
    if WINDOW:
        oldest = tl.maximum(lowest - WINDOW + 1, 0)
        begin = oldest // SPAN * SPAN
    if parts is not None:
        share = tl.cdiv(tl.cdiv(end - begin, SPAN), each) * SPAN
        begin, end = begin + place * share, tl.minimum(begin + place * share + share, end)
        if begin >= end:
            return
    if WINDOW:
        begin = tl.maximum(begin, oldest // BLOCK_N * BLOCK_N)
    if (first_row < 0) | (first_row >= count * GROUP):
        return

    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    position = length - count + row // GROUP
    token, head = (first_query + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    vector, real = token * kv_heads * GROUP + head, position < length
    source = q + token * q_stride + head * q_head_stride
    queries = pieces.load(source, real, WIDTH)

    k += kv_head * k_head_stride
    if v is not None:
        v += kv_head * v_head_stride
    key_index += sequence.to(tl.int64) * table_stride
    if not PAGE:
        first_key = tl.load(key_index).to(tl.int64)
        k += first_key * K_STRIDES[1]
        if v is not None:
            v += first_key * V_STRIDES[1]
    store = None if parts is None else (parts + vector * spans * (BLOCK_D + SPARE), real)
    whole = softmax.fold_keys(
        queries,
        position,
        lowest,
        k,
        v,
        key_index,
        begin,
        end,
        oldest,
        scale * LOG2_E,
        store,
        K_STRIDES,
        V_STRIDES,
        WIDTH,
        V_WIDTH,
        PAGE,
        BLOCK_N,
        WINDOW,
    )
    if parts is None:
        result = tl.where(position >= 0, softmax.quotient(whole, sinks, head), 0.0)
        tl.store(out + vector * V_WIDTH + column, result, real & (column < V_WIDTH))


@triton.jit(
    do_not_specialize=["sequences", "spans", "heads"],
    do_not_specialize_on_alignment=["query_offsets", "key_lengths"],
)
def _merge_spans(
    out: tl.tensor,
    parts: tl.tensor,
    sinks: tl.tensor,
    query_offsets: tl.tensor,
    key_lengths: tl.tensor,
    sequences: tl.tensor,
    spans: tl.tensor,
    heads: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """One query and head, from the parts that `_attention` stored."""
    token, vector = tl.program_id(0) // heads, tl.program_id(0) + tl.zeros((1, 1), tl.int64)
    sequence = tl.arange(0, SEARCH)  # Enough, as each has at least two of the resident programs.
    first = tl.load(query_offsets + sequence, sequence < sequences, 0)
    last = tl.load(query_offsets + sequence + 1, sequence < sequences, 0) - 1
    length = tl.load(key_lengths + sequence, sequence < sequences, 0)
    keys = tl.max(tl.where((first <= token) & (token <= last), length - (last - token), 0))

    parts += vector * spans * (BLOCK_D + SPARE)
    whole = softmax.nothing(1, 1, BLOCK_D)
    first_span = 0
    if WINDOW:
        first_span = tl.maximum(keys - WINDOW, 0) // SPAN
    for start in range(first_span, tl.cdiv(keys, SPAN), 16):
        for step in tl.static_range(16):  # so that their loads are in flight together
            part = softmax.load_part(parts, start + step, (start + step) * SPAN < keys, BLOCK_D)
            whole = softmax.merge(whole, part)
    column = tl.arange(0, BLOCK_D)[None, :]
    result = tl.where(keys > 0, softmax.quotient(whole, sinks, vector % heads), 0.0)
    tl.store(out + vector * WIDTH + column, result, column < WIDTH)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: AttentionBatch,
    scale: float,
    out: torch.Tensor | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention whose result for a query and head depends on them and on their keys alone.

    Each KV split of 512 keys is reduced in order, in blocks at fixed positions, by a float32 online
    softmax. The weights are rounded to the inputs' dtype for their matmul with the values. Their
    own sum is kept for each place in the block, and added over a fixed tree at the split's end.
    Splits are merged from first to last, whether one program reduced them or many. The quotient is
    rounded once. Rows of no sequence are zeros. An `out` must be contiguous.

    A `window` moves no block and no split. Those that it hides whole leave a sum as it is. A sink's
    weight is added to the merged total.

    Memory past a sequence's keys, or before its first query's window, is never read. A value
    between them that is not finite can reach the other queries of its own tile, as 0 × inf.
    """
    tokens, heads, width = q.shape
    sequences, v_width = batch.key_lengths.shape[0], v.shape[-1]
    out, parts = q.new_empty((tokens, heads, v_width)) if out is None else out, None
    if not sequences or not batch.max_queries:
        return out.zero_()
    if batch.block_table is not None:
        key_index, page = batch.block_table.contiguous(), k.shape[1]
        most_keys, strides = key_index.shape[1] * page, [it.stride()[:2] for it in (k, v)]
    else:
        assert batch.key_offsets is not None
        key_index, page, most_keys = batch.key_offsets, 0, len(k)
        strides = [(it.stride(0),) * 2 for it in (k, v)]
    if window is None and prefill.suits(q, k, v, batch):
        prefill.attention_prefill(out, q, k, v, batch, scale, sinks, key_index, page, strides)
        return out

    if k.shape[-2] == 1 and is_wide(q) and heads % DECODE_TILE.rows == 0:
        # As several key heads in one place, each of whose tiles can then spread its KV splits.
        k, v = (it.expand(*it.shape[:-2], heads // DECODE_TILE.rows, -1) for it in (k, v))
    kv_heads, columns = k.shape[-2], max(16, next_power_of_two(v_width))
    group, values = heads // kv_heads, None if pieces.is_first_piece(v, k) else v
    tile = choose_tile(q, batch.max_queries * group)
    each = ceil_div(batch.max_queries * group, tile.rows)
    ragged = ragged_tiles(tokens * group, sequences, tile.rows)
    spans = ceil_div(most_keys, SPAN.value)
    workers = min(spans, RESIDENT // (sequences * kv_heads))
    if batch.max_queries * group <= DECODE_TILE.rows and workers > 1:
        each = workers
        parts = q.new_empty((tokens * heads, spans, columns + SPARE.value), dtype=torch.float32)
    elif each * sequences > ragged:
        each = 0
    layout = batch.query_offsets, batch.key_lengths
    launch(
        _attention,
        (each * sequences or ragged) * kv_heads,
        *(out, parts, q, k, values, sinks, *layout, key_index, tokens, sequences, each, spans),
        *(kv_heads, key_index.stride(0), float(scale), q.stride(0), q.stride(1)),
        *(k.stride(-2), v.stride(-2), *strides, group, width, v_width, page),
        *(tile.rows, KEY_BLOCK[q.itemsize], columns, window or 0),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if parts is not None:
        arguments = out, parts, sinks, *layout, sequences, spans, heads, v_width, columns
        launch(_merge_spans, tokens * heads, *arguments, window or 0, num_warps=1)
    return out
