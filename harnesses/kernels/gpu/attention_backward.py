"""Attention's gradients: one kernel for the queries', then one for the keys' and values'.

Both compute the scores again, so that one program owns each sum and a rerun has the same bits,
unless sequences share keys. All tensors are contiguous.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import AttentionBatch
from harnesses.kernels.gpu.attention import is_wide
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.launch import ceil_div, launch
from harnesses.kernels.gpu.online_softmax import FLOOR
from harnesses.kernels.gpu.ragged import find_sequence, ragged_tiles

# Rows, keys, warps and stages. A row is a (query, head) pair, as in the forward pass.
QUERY_TILE = 128, 64, 8, 3
KEY_TILE = 64, 128, 8, 3
WIDE_TILE = 16, 16, 4, 2

_LAYOUT = ["query_offsets", "key_lengths", "key_offsets"]


@triton.jit
def _places(vectors: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The offsets of these vectors' elements, and which exist."""
    column = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    return vectors.to(tl.int64)[:, None] * WIDTH + column, real[:, None] & (column < WIDTH)


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=_LAYOUT)
def _query_gradients(
    grad_q: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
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
    at, inside = _places(vector, real, WIDTH)
    queries, given = tl.load(q + at, inside, 0.0), tl.load(grad + at, inside, 0.0)
    mean = tl.sum(given.to(tl.float32) * tl.load(out + at, inside, 0.0).to(tl.float32), 1)

    peak, total = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    found = tl.zeros(queries.shape, tl.float32)
    end = tl.minimum(length - count + (place * BLOCK_M + BLOCK_M - 1) // GROUP + 1, length)
    begin = 0
    if WINDOW:
        begin = tl.maximum(length - count + place * BLOCK_M // GROUP - WINDOW + 1, 0)
        peak = tl.full((BLOCK_M,), FLOOR, tl.float32)  # A row may see no key of the first blocks.
    for start in range(begin, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        key_at, present = _places((first_key + key) * KV_HEADS + kv_head, key < end, WIDTH)
        keys, values = tl.load(k + key_at, present, 0.0), tl.load(v + key_at, present, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        slopes = tl.dot(given, tl.trans(values), input_precision="ieee")
        scores = tl.where(key[None, :] <= position[:, None], scores, float("-inf"))
        if WINDOW:
            scores = tl.where(key[None, :] > position[:, None] - WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        slopes = (weights * (slopes - mean[:, None])).to(keys.dtype)
        found = tl.dot(slopes, keys, found * decay[:, None], input_precision="ieee")
    tl.store(grad_q + at, found * (scale / total)[:, None], inside)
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
        key_at, present = _places((first_key + key) * KV_HEADS + kv_head, key < length, WIDTH)
        keys, values = tl.load(k + key_at, present, 0.0), tl.load(v + key_at, present, 0.0)
        of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
        stop = count
        if WINDOW:
            stop = tl.maximum(tl.minimum(start + BLOCK_N - 1 + WINDOW - (length - count), count), 0)
        for first in range(tl.maximum(start - (length - count), 0) * GROUP, stop * GROUP, BLOCK_M):
            row = first + tl.arange(0, BLOCK_M)
            real = row < count * GROUP
            vector = ((first_query + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
            at, inside = _places(vector, real, WIDTH)
            queries, given = tl.load(q + at, inside, 0.0), tl.load(grad + at, inside, 0.0)
            scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * (scale * LOG2_E)
            slopes = tl.dot(values, tl.trans(given), input_precision="ieee")
            weights = tl.exp2(scores - tl.load(log_totals + vector, real, float("inf"))[None, :])
            position = length - count + row[None, :] // GROUP
            weights = tl.where(key[:, None] <= position, weights, 0.0)
            if WINDOW:
                weights = tl.where(key[:, None] > position - WINDOW, weights, 0.0)
            slopes = weights * (slopes - tl.load(means + vector, real, 0.0)[None, :])
            of_values = tl.dot(weights.to(keys.dtype), given, of_values, input_precision="ieee")
            of_keys = tl.dot(slopes.to(keys.dtype), queries, of_keys, input_precision="ieee")
        # Only where sequences share keys do several programs add to one place.
        tl.atomic_add(grad_k + key_at, of_keys * scale, present, "relaxed")
        tl.atomic_add(grad_v + key_at, of_values, present, "relaxed")


def attention_backward(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: AttentionBatch,
    scale: float,
    out: torch.Tensor,
    window: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For packed keys. `out` is the forward pass's result."""
    (tokens, heads, width), kv_heads, sequences = q.shape, k.shape[1], len(batch.key_lengths)
    grad_q, (grad_k, grad_v) = q.new_zeros(q.shape), k.new_zeros((2, *k.shape), dtype=torch.float32)
    if not sequences:
        return grad_q, grad_k, grad_v
    statistics = [q.new_empty((tokens, heads), dtype=torch.float32) for _ in range(2)]
    shared = (
        *(it.contiguous() for it in (grad, q, k, v)),
        *(batch.query_offsets, batch.key_lengths, batch.key_offsets, sequences, float(scale)),
        *(kv_heads, heads // kv_heads, width, window or 0),
    )

    rows, keys, warps, stages = WIDE_TILE if is_wide(q) else QUERY_TILE
    programs = ragged_tiles(tokens * heads // kv_heads, sequences, rows) * kv_heads
    arguments = *statistics, out, *shared, rows, keys
    launch(_query_gradients, programs, grad_q, *arguments, num_warps=warps, num_stages=stages)

    rows, keys, warps, stages = WIDE_TILE if is_wide(q) else KEY_TILE
    programs = ceil_div(len(k), sequences * keys) * sequences * kv_heads
    arguments = grad_v, *statistics, *shared, rows, keys
    launch(_key_gradients, programs, grad_k, *arguments, num_warps=warps, num_stages=stages)
    return grad_q, grad_k, grad_v
