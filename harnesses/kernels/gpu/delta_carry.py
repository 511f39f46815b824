"""The first half of the gated delta rule's backward pass: the chunked form, in both directions.

In a chunk, token i sees token j ≤ i through `decay[i, j]`, and the state S[K, V] before the chunk
through `carried[i]`. The state after it sees token j through `left[j]`. With unit keys:

    inverse = (1 + beta × decay × K Kᵀ, below the diagonal)⁻¹
    U = inverse (beta × (V − carried × K S))
    Y = carried × Q S + (decay × Q Kᵀ) U
    S ← carried[-1] × S + Kᵀ (left × U)

Z is the gradient of what `inverse` multiplies. `times` holds beta in place of the step.
"""

import triton
import triton.language as tl

from harnesses.kernels.gpu.chunks import (
    CHUNK,
    VARYING,
    chunk_rows,
    chunk_times,
    columns,
    edge_of,
    find_chunk,
    load,
    store,
)
from harnesses.kernels.gpu.delta_step import EPSILON

PART = tl.constexpr(32)  # Of a state's V columns, that are worked on together.


@triton.jit
def inverse_length(rows: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + EPSILON)


@triton.jit
def decays(so_far: tl.tensor) -> tl.tensor:
    time = tl.arange(0, CHUNK)
    seen = time[:, None] >= time[None, :]
    return tl.exp(tl.where(seen, so_far[:, None] - so_far[None, :], -float("inf")))


@triton.jit
def _invert(system: tl.tensor) -> tl.tensor:
    """Of 1 plus what lies below the diagonal. Each pass joins pairs of blocks on the diagonal."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -system, 0.0))
    size = 2
    while size < CHUNK:
        joining = tl.where((i > j) & (i ^ j >= size) & (i ^ j < 2 * size), system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining), inverse)
        size *= 2
    return inverse


@triton.jit(**VARYING)
def solve(
    inverses: tl.tensor,
    overlaps: tl.tensor,
    queries: tl.tuple,
    keys: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """What needs no state: scaled queries, unit keys, `inverse`, and `decay × Q Kᵀ`."""
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, end = find_chunk(offsets, slots, sequences, chunk)
    if first >= end:
        return
    dtype: tl.constexpr = inverses.dtype.element_ty
    group = head // (HEADS // GROUPS)
    query = load(chunk_rows(q, group, first, end, SIZE)).to(tl.float32)
    query = (query * (inverse_length(query) * SIZE**-0.5)).to(dtype)
    key = load(chunk_rows(k, group, first, end, SIZE)).to(tl.float32)
    key = (key * inverse_length(key)).to(dtype)
    if head % (HEADS // GROUPS) == 0:
        store(chunk_rows(queries, group, first, end, SIZE), query)
        store(chunk_rows(keys, group, first, end, SIZE), key)
    beta, so_far, _ = chunk_times(times, tokens, head, first, end, HEADS)
    decay, place = decays(so_far), chunk * HEADS + head
    store(edge_of(overlaps, place, CHUNK, CHUNK), tl.dot(query, tl.trans(key)) * decay)
    system = tl.dot(key, tl.trans(key)) * decay * beta[:, None]
    store(edge_of(inverses, place, CHUNK, CHUNK), _invert(system))


@triton.jit
def rows_part(
    stream: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    part: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    pointers, inside = chunk_rows(stream, head, first, end, PART)
    return pointers + part * PART, inside & (part * PART + columns(PART)[None, :] < WIDTH)


@triton.jit
def edge_part(
    edges: tl.tensor, index: tl.tensor, part: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    n, p = columns(SIZE)[:, None], part * PART + columns(PART)[None, :]
    return edges + index.to(tl.int64) * SIZE * WIDTH + (n * WIDTH + p), (n < SIZE) & (p < WIDTH)


@triton.jit(**VARYING)
def carry(
    edges: tl.tensor,
    solved: tl.tuple,
    given: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    inverses: tl.tensor,
    overlaps: tl.tensor,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    """From V, each chunk's U and the state before it.

    Backwards, from the gradient of Y, each chunk's Z and the state's gradient after it.
    """
    parts = tl.cdiv(WIDTH, PART)
    sequence, head = tl.program_id(0) // (parts * HEADS), tl.program_id(0) // parts % HEADS
    dtype: tl.constexpr = edges.dtype.element_ty
    group, part = head // (HEADS // GROUPS), tl.program_id(0) % parts
    start, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    slot = sequence if slots is None else tl.load(slots + sequence)
    chunks = tl.where(slot < 0, 0, tl.cdiv(end - start, CHUNK))
    state = tl.zeros((columns(SIZE).shape[0], PART), tl.float32)
    for turn in range(chunks):
        number = chunks - 1 - turn if BACKWARDS else turn
        first, place = start + number * CHUNK, (start // CHUNK + sequence + number) * HEADS + head
        edge = state.to(dtype)
        store(edge_part(edges, place, part, SIZE, WIDTH), edge)
        beta, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
        beta, carried, left = (
            beta[:, None],
            tl.exp(so_far)[:, None],
            tl.exp(whole - so_far)[:, None],
        )
        key = load(chunk_rows(keys, group, first, end, SIZE))
        rows = load(rows_part(given, head, first, end, part, WIDTH))
        inverse = load(edge_of(inverses, place, CHUNK, CHUNK))
        state *= tl.exp(whole)
        if BACKWARDS:
            query = load(chunk_rows(queries, group, first, end, SIZE))
            state = tl.dot(tl.trans(query), (rows * carried).to(dtype), state)
            overlap = load(edge_of(overlaps, place, CHUNK, CHUNK))
            of_u = tl.dot(tl.trans(overlap), rows, tl.dot(key, edge) * left)
            found = tl.dot(tl.trans(inverse), of_u.to(dtype))
            written = -found * (beta * carried)
        else:
            found = tl.dot(inverse, ((rows - tl.dot(key, edge) * carried) * beta).to(dtype))
            written = found * left
        store(rows_part(solved, head, first, end, part, WIDTH), found)
        state = tl.dot(tl.trans(key), written.to(dtype), state)
