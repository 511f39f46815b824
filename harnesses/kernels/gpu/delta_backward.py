"""The gradients of the gated delta rule, in the chunked form, which tensor cores can run.

Once `delta_carry` has passed along the sequences, in its notation, all chunks run at once. One
program owns each sum, so a rerun has the same bits.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.gpu.chunks import (
    CHUNK,
    VARYING,
    chunk_rows,
    chunk_times,
    columns,
    count_chunks,
    edge_of,
    find_chunk,
    find_times,
    load,
    store,
)
from harnesses.kernels.gpu.delta_carry import (
    PART,
    carry,
    decays,
    edge_part,
    inverse_length,
    rows_part,
    solve,
)
from harnesses.kernels.gpu.launch import ceil_div, launch


@triton.jit
def _below(square: tl.tensor) -> tl.tensor:
    time = tl.arange(0, CHUNK)
    return tl.where(time[:, None] > time[None, :], square, 0.0)


@triton.jit(**VARYING)
def _head_gradients(
    shares: tl.tensor,
    grad_v: tl.tuple,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_overlaps: tl.tensor,
    grad_systems: tl.tensor,
    grad: tl.tuple,
    u: tl.tuple,
    z: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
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
    """Of the logarithms of each token's beta and decay, of V, and of this head's Q Kᵀ and K Kᵀ."""
    place = tl.program_id(0)
    head, time = place % HEADS, tl.arange(0, CHUNK)
    first, end = find_chunk(offsets, slots, sequences, place // HEADS)
    if first >= end:
        return
    beta, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
    query = load(chunk_rows(queries, head // (HEADS // GROUPS), first, end, SIZE))
    key = load(chunk_rows(keys, head // (HEADS // GROUPS), first, end, SIZE))
    of_overlap = tl.zeros((CHUNK, CHUNK), tl.float32)
    of_system = tl.zeros((CHUNK, CHUNK), tl.float32)
    of_beta, entering, leaving = (tl.zeros((CHUNK,), tl.float32),) * 3
    through = 0.0
    for part in range(tl.cdiv(WIDTH, PART)):
        given = load(rows_part(grad, head, first, end, part, WIDTH))
        written = load(rows_part(u, head, first, end, part, WIDTH))
        solved = load(rows_part(z, head, first, end, part, WIDTH))
        before = load(edge_part(states, place, part, SIZE, WIDTH))
        after = load(edge_part(grad_states, place, part, SIZE, WIDTH))
        of_values = solved * beta[:, None]
        store(rows_part(grad_v, head, first, end, part, WIDTH), of_values)
        of_overlap = tl.dot(given, tl.trans(written), of_overlap)
        of_system = tl.dot(solved, tl.trans(written), of_system)
        of_beta += tl.sum(solved.to(tl.float32) * written, 1)
        entering += tl.sum(tl.dot(query, before) * given - tl.dot(key, before) * of_values, 1)
        leaving += tl.sum(tl.dot(key, after) * written, 1)
        through += tl.sum(before.to(tl.float32) * after)

    decay = decays(so_far)
    of_overlap, of_system = of_overlap * decay, _below(of_system * decay * -beta[:, None])
    store(edge_of(grad_overlaps, place, CHUNK, CHUNK), of_overlap)
    store(edge_of(grad_systems, place, CHUNK, CHUNK), of_system)
    # A token's decay scales each path that starts before it, and ends at it or later.
    paths = _below(of_overlap * tl.dot(query, tl.trans(key)))
    paths += of_system * tl.dot(key, tl.trans(key))
    ending = entering * tl.exp(so_far) + tl.sum(paths, 1) - tl.sum(paths, 0)
    leaving *= tl.exp(whole - so_far)
    beyond = tl.cumsum(leaving, 0) - leaving + through * tl.exp(whole)
    found = of_beta, tl.cumsum(ending, 0, reverse=True) + beyond
    for kind in tl.static_range(2):
        own = shares + (kind * HEADS + head).to(tl.int64) * tokens + first
        tl.store(own + time, found[kind], time < end - first)


@triton.jit(**VARYING)
def _group_gradients(
    out: tl.tensor,
    raw: tl.tuple,
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_overlaps: tl.tensor,
    grad_systems: tl.tensor,
    grad: tl.tuple,
    u: tl.tuple,
    z: tl.tuple,
    queries: tl.tuple,
    keys: tl.tuple,
    times: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    """Of `raw`, which is q or k before its norm."""
    chunk, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    first, end = find_chunk(offsets, slots, sequences, chunk)
    if first >= end:
        return
    dtype: tl.constexpr = out.dtype.element_ty
    total = tl.zeros((CHUNK, columns(SIZE).shape[0]), tl.float32)
    parts = tl.cdiv(WIDTH, PART)
    for turn in range(HEADS // GROUPS * parts):
        head, part = group * (HEADS // GROUPS) + turn // parts, turn % parts
        beta, so_far, whole = chunk_times(times, tokens, head, first, end, HEADS)
        if OF_KEYS:  # A key writes to the state, and also reads it as a query does.
            written = load(rows_part(u, head, first, end, part, WIDTH))
            written = (written * tl.exp(whole - so_far)[:, None]).to(dtype)
            after = load(edge_part(grad_states, chunk * HEADS + head, part, SIZE, WIDTH))
            total = tl.dot(written, tl.trans(after), total)
        weight = tl.exp(so_far) * (-beta if OF_KEYS else 1.0)
        read = load(rows_part(z if OF_KEYS else grad, head, first, end, part, WIDTH))
        before = load(edge_part(states, chunk * HEADS + head, part, SIZE, WIDTH))
        total = tl.dot((read * weight[:, None]).to(dtype), tl.trans(before), total)

    key = load(chunk_rows(keys, group, first, end, SIZE))
    query = load(chunk_rows(queries, group, first, end, SIZE))
    for member in range(HEADS // GROUPS):
        place = tl.program_id(0) * (HEADS // GROUPS) + member
        of_overlap = load(edge_of(grad_overlaps, place, CHUNK, CHUNK))
        if OF_KEYS:
            of_system = load(edge_of(grad_systems, place, CHUNK, CHUNK))
            total = tl.dot(tl.trans(of_system), key, tl.dot(of_system, key, total))
            total = tl.dot(tl.trans(of_overlap), query, total)
        else:
            total = tl.dot(of_overlap, key, total)

    rows = load(chunk_rows(raw, group, first, end, SIZE)).to(tl.float32)
    unit = inverse_length(rows)
    total -= rows * (tl.sum(total * rows, 1, keep_dims=True) * unit * unit)
    total *= unit if OF_KEYS else unit * SIZE**-0.5
    store(chunk_rows((out, GROUPS * SIZE, SIZE), group, first, end, SIZE), total)


def _stream(rows: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    return rows, rows.stride(0), rows.stride(1)


def delta_rule_backward(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    batch: StateBatch,
) -> tuple[torch.Tensor, ...]:
    """For 16-bit inputs, to whose dtype the matmuls' operands are rounded."""
    (tokens, heads, width), (_, groups, size) = v.shape, k.shape
    times, slopes, rates = find_times(a, a_log, dt_bias, batch)
    steps, gates = times[0].clone(), b.T.float().where(batch.owners(tokens) >= 0, 0)
    times[0] = gates.sigmoid()
    chunks = count_chunks(batch, tokens)
    shared = times, batch.offsets, batch.slots, batch.count, tokens, heads, width, groups, size

    squares = [v.new_empty((chunks, heads, CHUNK.value, CHUNK.value)) for _ in range(2)]
    states, grad_states = (v.new_empty((chunks, heads, size, width)) for _ in range(2))
    queries, keys, u, z = (_stream(it.new_empty(it.shape)) for it in (q, k, v, v))
    given, programs = _stream(grad.contiguous()), batch.count * heads * ceil_div(width, PART.value)
    launch(solve, chunks * heads, *squares, queries, keys, _stream(q), _stream(k), *shared)
    launch(carry, programs, states, u, _stream(v), queries, keys, *squares, *shared, False)
    launch(carry, programs, grad_states, z, given, queries, keys, *squares, *shared, True)

    grad_q, grad_k, grad_v = (it.new_zeros(it.shape) for it in (q, k, v))
    shares = times.new_zeros((2, heads, tokens))
    # The squares are done with, and make room for their gradients.
    found = states, grad_states, *squares, given, u, z, queries, keys, *shared
    launch(_head_gradients, chunks * heads, shares, _stream(grad_v), *found, num_stages=2)
    for out, raw, of_keys in (grad_q, q, False), (grad_k, k, True):
        launch(_group_gradients, chunks * groups, out, _stream(raw), *found, of_keys, num_stages=2)

    of_beta, of_decay = shares
    grad_a, grad_b = of_decay * rates[:, None] * slopes, of_beta * (-gates).sigmoid()
    grad_a_log = (of_decay * steps).sum(1) * rates
    return grad_q, grad_k, grad_v, grad_a.T, grad_b.T, grad_a_log, grad_a.sum(1)
