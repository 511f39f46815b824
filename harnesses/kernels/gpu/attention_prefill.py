"""Prefill attention on Hopper, with the arithmetic of `online_softmax` and so the bits of decode.

One program stays on each SM. Four of its warps load, and two groups of four each reduce half of a
tile against the same keys.
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu import prefill_loader as loader
from harnesses.kernels.gpu import prefill_narrow as narrow
from harnesses.kernels.gpu import prefill_softmax as softmax
from harnesses.kernels.gpu import prefill_wide as wide
from harnesses.kernels.gpu.attention_pieces import is_first_piece
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.hopper import mma, on_hopper, signal
from harnesses.kernels.gpu.launch import MULTIPROCESSORS, launch
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS, LATENT, PIECE
from harnesses.kernels.gpu.prefill_softmax import BY_ROW
from harnesses.kernels.gpu.ragged import ragged_tiles


@gluon.jit
def _reduce_tiles(
    tiles: tl.tuple,
    blocks: tl.tuple,
    out: gl.tensor,
    room: tl.tuple,
    sinks: gl.tensor,
    scale: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    V_WIDTH: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    _, queries, _, free = tiles
    HALVES: gl.constexpr = queries[0].shape[0]
    COLUMNS: gl.constexpr = queries[0].shape[2]
    # Wide heads leave no shared memory for a change of layout.
    STORED: gl.constexpr = loader.coalesced(COLUMNS) if V_WIDTH == COLUMNS else mma(COLUMNS)
    if HALVES == 1:
        out += WHICH * V_WIDTH // 2
    turn, block = gl.cast(0, gl.uint32), gl.cast(0, gl.uint32)
    facts = loader.receive(tiles, turn)
    while facts[0] > 0:
        count, kv_head, first_query, cached, first_row, end = facts
        first_row += WHICH % HALVES * HALF
        own = first_row + gl.arange(0, HALF, BY_ROW)
        rows = scale, cached + own // GROUP, cached + first_row // GROUP
        if V_WIDTH == COLUMNS:
            held = queries[0].index(WHICH).load(gl.DotOperandLayout(0, mma(KEYS), 2))
            signal(free, turn)
            part = narrow.reduce_keys(held, blocks, block, end, rows)
        else:
            part = wide.reduce_keys(queries, blocks, block, end, rows, room, WHICH)
            signal(free, turn)
        peak, total, mixed, block = part

        sink = None if sinks is None else sinks + kv_head * GROUP + own % GROUP
        row = first_row + gl.arange(0, HALF, gl.SliceLayout(1, STORED))[:, None]
        token = (first_query + row // GROUP).to(gl.int64)
        target = out + ((token * KV_HEADS + kv_head) * GROUP + row % GROUP) * V_WIDTH
        target += gl.arange(0, COLUMNS, gl.SliceLayout(0, STORED))[None, :]
        for piece in gl.static_range(len(mixed)):
            result = softmax.quotient(mixed[piece], peak, total, rows[1], sink)
            result = gl.convert_layout(result.to(out.dtype.element_ty), STORED)
            gl.store(target + piece * PIECE, result, row < count * GROUP)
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
    sinks: gl.tensor,
    scratch: gl.tensor,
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
    V_WIDTH: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """`q` comes with the strides of a token and a head, `k` and `v` with that of a head."""
    before, after = gl.load(query_offsets), gl.load(query_offsets + sequences)
    _zero_padding(out, before, after, tokens, KV_HEADS * GROUP * V_WIDTH)
    tiles, blocks = loader.allocate(out.dtype.element_ty, WIDTH)
    work, batch = (items, claimed), (query_offsets, key_lengths, key_index, table_stride, sequences)
    room = scratch, wide.mailbox(out.dtype.element_ty) if WIDTH == LATENT else ()
    scale *= LOG2_E
    gl.warp_specialize(
        [
            (
                _reduce_tiles,
                (tiles, blocks, out, room, sinks, scale, KV_HEADS, GROUP, V_WIDTH, 0),
            ),
            (
                _reduce_tiles,
                (tiles, blocks, out, room, sinks, scale, KV_HEADS, GROUP, V_WIDTH, 1),
            ),
            (
                loader.load,
                (
                    tiles,
                    blocks,
                    work,
                    batch,
                    q,
                    k,
                    v,
                    K_STRIDES,
                    V_STRIDES,
                    KV_HEADS,
                    GROUP,
                    WIDTH,
                    PAGE,
                ),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


def suits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: AttentionBatch) -> bool:
    """Whether a sequence may fill a tile, and Triton will see that all rows are aligned."""
    width, rows = q.shape[2], batch.max_queries * (q.shape[1] // k.shape[-2])
    known = v.shape[-1] == width in (64, 128, 256) and rows > HALF.value
    if width == LATENT.value and is_first_piece(v, k):
        # A small decode batch is faster where its KV splits spread over the SMs.
        known = rows * len(batch.key_lengths) >= HALF.value * MULTIPROCESSORS // 4
    if not (known and q.itemsize == 2 and on_hopper(q)):
        return False
    return not any(size % 16 for it in (q, k, v) for size in (it.data_ptr(), *it.stride()[:-1]))


def attention_prefill(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: AttentionBatch,
    scale: float,
    sinks: torch.Tensor | None,
    key_index: torch.Tensor,
    page: int,
    strides: list[tuple[int, ...]],
) -> None:
    (tokens, heads, width), kv_heads, sequences = q.shape, k.shape[-2], len(batch.key_lengths)
    items = ragged_tiles(tokens * heads // kv_heads, sequences, loader.tile_rows(width)) * kv_heads
    programs, scratch = min(items, MULTIPROCESSORS), None
    if width > PIECE.value:
        scratch = q.new_empty((programs, 2, wide.SCRATCH.value), dtype=torch.float32)
    launch(
        _attention_prefill,
        programs,
        *(out, (q, *q.stride()[:2]), (k, k.stride(-2)), (v, v.stride(-2)), sinks, scratch),
        *(batch.query_offsets, batch.key_lengths, key_index, key_index.stride(0), sequences),
        *(tokens, items, key_index.new_zeros(1), float(scale)),
        *(*strides, kv_heads, heads // kv_heads, width, v.shape[-1], page),
    )
