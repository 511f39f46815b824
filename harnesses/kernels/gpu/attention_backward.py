"""Attention's gradients: one kernel for the queries', then one for the keys' and values'.

Both compute the scores again, so that one program owns each sum and a rerun has the same bits,
unless sequences share keys. All tensors are contiguous.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu import attention_pieces as pieces
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.launch import ceil_div, launch
from harnesses.kernels.gpu.online_softmax import FLOOR
from harnesses.kernels.gpu.ragged import find_sequence, ragged_tiles

# Rows, keys, warps and stages. A row is a (query, head) pair, as in the forward pass.
QUERY_TILE = 128, 64, 8, 3
KEY_TILE = 64, 128, 8, 3
WIDE_TILES = (128, 32, 8, 2), (64, 32, 4, 2)  # The same two for heads of up to 256.
FLOAT32_TILE = 16, 16, 4, 2
LATENT_TILE = 16, 16, 8, 2

_LAYOUT = ["query_offsets", "key_lengths", "key_offsets"]


def choose_tiles(q: torch.Tensor) -> tuple[tuple[int, ...], ...]:
    """For the queries' kernel and the keys'."""
    if q.shape[2] > 256:
        return LATENT_TILE, LATENT_TILE
    if q.itemsize == 4:
        return FLOAT32_TILE, FLOAT32_TILE
    return WIDE_TILES if q.shape[2] > 128 else (QUERY_TILE, KEY_TILE)


@triton.jit
def _load(x: tl.tensor, vectors: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return pieces.load(x + vectors.to(tl.int64)[:, None] * WIDTH, real[:, None], WIDTH)


@triton.jit
def _zeros(like: tl.tuple) -> tl.tuple:
    totals: tl.tuple = ()
    for i in tl.static_range(len(like)):
        totals += (tl.zeros(like[i].shape, tl.float32),)
    return totals


@triton.jit
def _scaled(totals: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        scaled += (totals[i] * factor,)
    return scaled


@triton.jit
def _accumulate(totals: tl.tuple, weights: tl.tensor, rows: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    weights = weights.to(rows[0].dtype)
    for i in tl.static_range(len(rows)):
        sums += (tl.dot(weights, rows[i], totals[i], input_precision="ieee"),)
    return sums


@triton.jit
def _write(
    x: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    totals: tl.tuple,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows, column = x + vectors.to(tl.int64)[:, None] * WIDTH, pieces.columns(WIDTH)
    for i in tl.static_range(len(totals)):
        inside = real[:, None] & (column[i] < WIDTH)
        if ADD:
            tl.atomic_add(rows + column[i], totals[i], inside, "relaxed")
        else:
            tl.store(rows + column[i], totals[i], inside)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=_LAYOUT)
def _query_gradients(
    grad_q: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_offsets: tl.tensor,
    key_lengths: tl.tensor,
    key_offsets: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Also stores each row's softmax denominator, and the mean of its weights' gradients."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence, place = find_sequence(query_offsets, sequences, tile, GROUP, BLOCK_M)
    first_query, first_key = tl.load(query_offsets + sequence), tl.load(key_offsets + sequence)
    count = tl.load(query_offsets + sequence + 1) - first_query
    length = tl.load(key_lengths + sequence)
    if (place < 0) | (place * BLOCK_M >= count * GROUP) | (length <= 0):
        return
    row = place * BLOCK_M + tl.arange(0, BLOCK_M)
    position = length - count + row // GROUP
    real = (position >= 0) & (position < length)
    vector = ((first_query + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
    queries, given = _load(q, vector, real, WIDTH), _load(grad, vector, real, V_WIDTH)
    result, mean = _load(out, vector, real, V_WIDTH), tl.zeros((BLOCK_M,), tl.float32)
    for i in tl.static_range(len(given)):
        mean += tl.sum(given[i].to(tl.float32) * result[i].to(tl.float32), 1)

    peak, total = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    found = _zeros(queries)
    end = tl.minimum(length - count + (place * BLOCK_M + BLOCK_M - 1) // GROUP + 1, length)
    begin = 0
    if WINDOW:
        begin = tl.maximum(length - count + place * BLOCK_M // GROUP - WINDOW + 1, 0)
        peak = tl.full((BLOCK_M,), FLOOR, tl.float32)  # A row may see no key of the first blocks.
    if sinks is not None:
        sink = tl.load(sinks + kv_head * GROUP + row % GROUP).to(tl.float32)
        peak, total = tl.maximum(sink * LOG2_E, FLOOR), total + 1
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        at, present = (first_key + key) * KV_HEADS + kv_head, key < end
        keys, values = _load(k, at, present, WIDTH), _load(v, at, present, V_WIDTH)
        scores, slopes = pieces.inner(queries, keys) * (scale * LOG2_E), pieces.inner(given, values)
        if start + BLOCK_N - 1 > length - count + place * BLOCK_M // GROUP:
            scores = tl.where(key[None, :] <= position[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(key[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        slopes = weights * (slopes - mean[:, None])
        found = _accumulate(_scaled(found, decay[:, None]), slopes, keys)
    _write(grad_q, vector, real, _scaled(found, (scale / total)[:, None]), WIDTH, False)
    tl.store(log_totals + vector, peak + tl.log2(total), real)
    tl.store(means + vector, mean, real)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=_LAYOUT)
def _key_gradients(
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_offsets: tl.tensor,
    key_lengths: tl.tensor,
    key_offsets: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The programs of one sequence and key head take its blocks of keys in turn."""
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, workers = tile % sequences, tl.num_programs(0) // KV_HEADS // sequences
    first_query, first_key = tl.load(query_offsets + sequence), tl.load(key_offsets + sequence)
    count = tl.load(query_offsets + sequence + 1) - first_query
    length = tl.load(key_lengths + sequence)
    for start in range(tile // sequences * BLOCK_N, length, workers * BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        at, present = (first_key + key) * KV_HEADS + kv_head, key < length
        keys, values = _load(k, at, present, WIDTH), _load(v, at, present, V_WIDTH)
        of_keys, of_values = _zeros(keys), _zeros(values)
        stop = count
        if WINDOW:
            stop = tl.maximum(tl.minimum(start + BLOCK_N - 1 + WINDOW - (length - count), count), 0)
        for first in range(tl.maximum(start - (length - count), 0) * GROUP, stop * GROUP, BLOCK_M):
            row = first + tl.arange(0, BLOCK_M)
            real = row < count * GROUP
            vector = ((first_query + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
            queries, given = _load(q, vector, real, WIDTH), _load(grad, vector, real, V_WIDTH)
            scores = pieces.inner(keys, queries) * (scale * LOG2_E)
            slopes = pieces.inner(values, given)
            weights = tl.exp2(scores - tl.load(log_totals + vector, real, float("inf"))[None, :])
            position = length - count + row[None, :] // GROUP
            if start + BLOCK_N - 1 > length - count + first // GROUP:
                weights = tl.where(key[:, None] <= position, weights, 0.0)
            if WINDOW:
                weights = tl.where(key[:, None] > position - WINDOW, weights, 0.0)
            slopes = weights * (slopes - tl.load(means + vector, real, 0.0)[None, :])
            of_values = _accumulate(of_values, weights, given)
            of_keys = _accumulate(of_keys, slopes, queries)
        # Only where sequences share keys do several programs add to one place.
        _write(grad_k, at, present, _scaled(of_keys, scale), WIDTH, True)
        _write(grad_v, at, present, of_values, V_WIDTH, True)


def attention_backward(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: AttentionBatch,
    scale: float,
    out: torch.Tensor,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """Of q, packed k and v, and any sinks. `out` is the forward pass's result."""
    (tokens, heads, width), kv_heads, sequences = q.shape, k.shape[1], len(batch.key_lengths)
    grad_q = q.new_zeros(q.shape)
    grad_k, grad_v = (it.new_zeros(it.shape, dtype=torch.float32) for it in (k, v))
    log_totals, means = (q.new_empty((tokens, heads), dtype=torch.float32) for _ in range(2))
    if sinks is not None:  # Their gradient also reads the rows of no sequence.
        log_totals.fill_(torch.inf)
        means.zero_()
    shared = (
        *(it.contiguous() for it in (grad, q, k, v)),
        *(batch.query_offsets, batch.key_lengths, batch.key_offsets, sequences, float(scale)),
        *(kv_heads, heads // kv_heads, width, v.shape[2], window or 0),
    )
    query_tile, key_tile = choose_tiles(q)
    if sequences:
        rows, keys, warps, stages = query_tile
        programs = ragged_tiles(tokens * heads // kv_heads, sequences, rows) * kv_heads
        arguments = log_totals, means, out, sinks, *shared, rows, keys
        launch(_query_gradients, programs, grad_q, *arguments, num_warps=warps, num_stages=stages)

        rows, keys, warps, stages = key_tile
        programs = ceil_div(len(k), sequences * keys) * sequences * kv_heads
        arguments = grad_v, log_totals, means, *shared, rows, keys
        launch(_key_gradients, programs, grad_k, *arguments, num_warps=warps, num_stages=stages)
    if sinks is None:
        return grad_q, grad_k, grad_v
    weights = (sinks.float() * LOG2_E.value - log_totals).exp2()
    return grad_q, grad_k, grad_v, -(weights * means).sum(0)
