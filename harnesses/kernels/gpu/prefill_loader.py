"""The warps of `attention_prefill` that claim tiles, and copy their inputs to shared memory."""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from harnesses.kernels.gpu.hopper import at, barriers, signal, wait, wait_for_reuse
from harnesses.kernels.gpu.online_softmax import KEY_BLOCK

# A tile's rows are (query, head) pairs of one sequence that share a key head.
HALF = gl.constexpr(64)  # The rows of one reducer.
KEYS = gl.constexpr(KEY_BLOCK[2])
PIECE = gl.constexpr(128)  # The most columns of one buffer.
LATENT = gl.constexpr(576)  # The width of the keys whose first four pieces are their values.

_NOTE = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))  # Every thread holds all of it.


@gluon.constexpr_function
def tile_rows(width: int) -> int:
    return HALF.value * (1 if width == LATENT.value else 2)


@gluon.constexpr_function
def _piece(width: int, first: int) -> int:
    return min(PIECE.value, width - first)


@gluon.constexpr_function
def coalesced(width: int) -> gl.BlockedLayout:
    """For 64 rows. Those of a thread are neighbours, and so tend to share a page."""
    return gl.BlockedLayout([width // 16, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _keys_that_share_a_page(page: int, width: int) -> int:
    return math.gcd(page, width // 16)


@gluon.jit
def _buffers(DTYPE: gl.constexpr, COUNT: gl.constexpr, WIDTH: gl.constexpr) -> tl.tuple:
    """For each piece of a head, `COUNT` buffers of 64 rows."""
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    pieces: tl.tuple = ()
    for first in gl.static_range(0, WIDTH, PIECE):
        pieces += (gl.allocate_shared_memory(DTYPE, (COUNT, KEYS, _piece(WIDTH, first)), SWIZZLED),)
    return pieces


@gluon.jit
def allocate(DTYPE: gl.constexpr, WIDTH: gl.constexpr) -> tl.tuple:
    """A tile's note and queries, and a ring of keys and values. Each ends in `ready` and `free`.

    A narrow head's keys and values share a turn of the ring, and a wide head's take one each.
    Each of the loader's 128 threads reports its own copies, and both reducers free them.
    """
    STAGES: gl.constexpr = 2 if WIDTH == LATENT else 4
    note = gl.allocate_shared_memory(gl.int32, (8,), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    queries = _buffers(DTYPE, tile_rows(WIDTH) // HALF, WIDTH)
    ring = _buffers(DTYPE, STAGES, WIDTH)
    if WIDTH <= PIECE:
        ring += _buffers(DTYPE, STAGES, WIDTH)
    tiles = note, queries, barriers(1, 128 + 1), barriers(1, 2)
    return tiles, (ring, barriers(STAGES, 128), barriers(STAGES, 2))


@gluon.jit
def _announce(tiles: tl.tuple, turn: gl.tensor, facts: tl.tuple) -> None:
    note, _, ready, _ = tiles
    index = gl.arange(0, 8, _NOTE)
    numbers = gl.zeros_like(index)
    for each in gl.static_range(len(facts)):
        numbers = gl.where(index == each, facts[each], numbers)
    note.store(numbers)
    async_copy.mbarrier_arrive(at(ready, turn), increment_count=False)
    signal(ready, turn)


@gluon.jit
def receive(tiles: tl.tuple, turn: gl.tensor) -> tl.tuple:
    """Waits for a tile's queries, and reads its note. The first fact is 0 if none is left."""
    note, _, ready, _ = tiles
    wait(ready, turn)
    index, numbers = gl.arange(0, 8, _NOTE), note.load(_NOTE)
    facts: tl.tuple = ()
    for each in gl.static_range(6):
        facts += (gl.sum(gl.where(index == each, numbers, 0), 0),)
    return facts


@gluon.jit
def _find_sequence(
    offsets: gl.tensor,
    sequences: gl.tensor,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
) -> tl.tuple:
    """`ragged.find_sequence` by bisection, which needs no exchange between warps."""
    sequence, after = 0, sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        reached = gl.load(offsets + middle) * GROUP // ROWS + middle <= tile
        sequence, after = gl.where(reached, middle, sequence), gl.where(reached, after, middle)
    return sequence, tile - (gl.load(offsets + sequence) * GROUP // ROWS + sequence)


@gluon.jit
def _pages(
    table: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    place: gl.tensor,
    PAGE: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    """The page of each key of a block or, if keys are packed, the row of the first."""
    if PAGE == 0:
        page = gl.load(table) + start
    else:
        RUN: gl.constexpr = _keys_that_share_a_page(PAGE, WIDTH)
        LAYOUT: gl.constexpr = place.reshape(KEYS // RUN, RUN).type.layout
        first = start + gl.arange(0, KEYS // RUN, gl.SliceLayout(1, LAYOUT)) * RUN
        page = gl.load(table + first // PAGE, first < end, 0)[:, None]
        page = page.broadcast_to(KEYS // RUN, RUN).reshape(KEYS)
        page = gl.convert_layout(page, place.type.layout)
    return page


@gluon.jit
def _copy(pieces: tl.tuple, turn: gl.tensor, rows: gl.tensor, real: gl.tensor) -> None:
    """Starts a copy of the rows at these pointers. Those that are not real become zeros."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, coalesced(pieces[0].shape[2]))
    for piece in gl.static_range(len(pieces)):
        column = piece * PIECE + gl.arange(0, pieces[piece].shape[2], LAYOUT)[None, :]
        target = at(pieces[piece], turn)
        async_copy.async_copy_global_to_shared(target, rows[:, None] + column, real[:, None])


@gluon.jit
def _rows(
    x: tl.tuple, kv_head: gl.tensor, page: gl.tensor, slot: gl.tensor, STRIDES: gl.constexpr
) -> gl.tensor:
    return x[0] + kv_head * x[1] + page * STRIDES[0] + slot.to(gl.int64) * STRIDES[1]


@gluon.jit
def load(
    tiles: tl.tuple,
    blocks: tl.tuple,
    work: tl.tuple,
    batch: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    K_STRIDES: gl.constexpr,
    V_STRIDES: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    PAGE: gl.constexpr,
) -> None:
    """Claims tiles backwards, so that a sequence's longest start first."""
    _, queries, _, queries_free = tiles
    ring, ready, free = blocks
    query_offsets, key_lengths, key_index, table_stride, sequences = batch
    items, claimed = work
    ROWS: gl.constexpr = tile_rows(WIDTH)
    COLUMNS: gl.constexpr = _piece(WIDTH, 0)
    place = gl.arange(0, KEYS, gl.SliceLayout(1, coalesced(COLUMNS)))
    turn, block, item = gl.cast(0, gl.uint32), gl.cast(0, gl.uint32), items - 1 - gl.program_id(0)
    while item >= 0:
        sequence, tile = _find_sequence(query_offsets, sequences, item // KV_HEADS, GROUP, ROWS)
        first_query, length = gl.load(query_offsets + sequence), gl.load(key_lengths + sequence)
        count, first_row = gl.load(query_offsets + sequence + 1) - first_query, tile * ROWS
        if (first_row >= 0) & (first_row < count * GROUP):
            kv_head = (item % KV_HEADS).to(gl.int64)
            end = gl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
            table = key_index + sequence.to(gl.int64) * table_stride
            coming = _pages(table, 0, end, place, PAGE, COLUMNS)

            wait_for_reuse(queries_free, turn)
            for half in gl.static_range(ROWS // HALF):
                row = first_row + half * HALF + place
                token, head = first_query + row // GROUP, kv_head * GROUP + row % GROUP
                rows = q[0] + token.to(gl.int64) * q[1] + head * q[2]
                _copy(queries, gl.to_tensor(half), rows, row < count * GROUP)
            facts = count, item % KV_HEADS, first_query, length - count, first_row, end
            _announce(tiles, turn, facts)
            turn += 1

            for start in range(0, end, KEYS):
                page = coming.to(gl.int64)
                coming = _pages(table, start + KEYS, end, place, PAGE, COLUMNS)
                slot = place
                if PAGE:
                    slot = (place if KEYS % PAGE == 0 else start + place) % PAGE
                real, keys = place < end - start, _rows(k, kv_head, page, slot, K_STRIDES)
                wait_for_reuse(free, block)
                if WIDTH <= PIECE:
                    _copy(ring[:1], block, keys, real)
                    _copy(ring[1:], block, _rows(v, kv_head, page, slot, V_STRIDES), real)
                else:
                    _copy(ring, block, keys, real)
                    if WIDTH != LATENT:
                        async_copy.mbarrier_arrive(at(ready, block), increment_count=False)
                        block += 1
                        wait_for_reuse(free, block)
                        _copy(ring, block, _rows(v, kv_head, page, slot, V_STRIDES), real)
                async_copy.mbarrier_arrive(at(ready, block), increment_count=False)
                block += 1
        item = items - 1 - gl.num_programs(0) - gl.atomic_add(claimed, 1, sem="relaxed")
    wait_for_reuse(queries_free, turn)
    _announce(tiles, turn, (0,))
    async_copy.commit_group()
    async_copy.wait_group(0)
