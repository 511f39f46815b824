"""Attention's arithmetic: keys are reduced within each KV split (`SPAN`), then splits are merged.

A part is a tuple of three, each with a row for each query: the highest score, the sum of the
weights about it, and the weighted sum of the values.
"""

import triton
import triton.language as tl

from harnesses.kernels.gpu import attention_pieces as pieces
from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.tree import tree_sum

# Keys in a block, by the bytes of an element, and in a KV split. Part of the rounding contract.
KEY_BLOCK = {2: 64, 4: 32}
SPAN = tl.constexpr(512)

FLOOR = tl.constexpr(-3e38)  # The peak of no keys. -inf less -inf would be NaN.
SPARE = tl.constexpr(16)  # A stored part has its peak and total in this many further columns.


@triton.jit
def nothing(ROWS: tl.constexpr, TOTALS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    peak = tl.full((ROWS,), FLOOR, tl.float32)
    return peak, tl.zeros((ROWS, TOTALS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Merging with `nothing` changes at most the sign of a zero."""
    peak = tl.maximum(earlier[0], later[0])
    old, new = tl.exp2(earlier[0] - peak)[:, None], tl.exp2(later[0] - peak)[:, None]
    return peak, tl.fma(earlier[1], old, later[1] * new), tl.fma(earlier[2], old, later[2] * new)


@triton.jit
def quotient(whole: tl.tuple, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A sink's weight may overflow, which gives the right limit. Adding 0 forgets a zero's sign."""
    total = whole[1]
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - whole[0][:, None])
    return tl.fma(whole[2], tl.div_rn(1.0, total), 0.0)


@triton.jit
def load_part(parts: tl.tensor, span: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    source = parts + span * (WIDTH + SPARE)
    mixed = tl.load(source + tl.arange(0, WIDTH)[None, :], real, 0.0)
    peak = tl.reshape(tl.load(source + WIDTH, real, FLOOR), (1,))
    return peak, tl.load(source + WIDTH + 1, real, 0.0), mixed


@triton.jit
def _close(whole: tl.tuple, state: tl.tuple, span: tl.tensor, store: tl.tuple) -> tl.tuple:
    part = state[0], tree_sum(state[1]), state[2]
    if store is None:
        whole = merge(whole, part)
    else:
        WIDTH: tl.constexpr = part[2].shape[1]
        target, real = store[0] + span * (WIDTH + SPARE), store[1]
        tl.store(target + tl.arange(0, WIDTH)[None, :], part[2], real)
        tl.store(target + WIDTH, part[0][:, None], real)
        tl.store(target + WIDTH + 1, part[1], real)
    return whole


@triton.jit
def _pages(
    table: tl.tensor, start: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The page of each key of a block, with as little arithmetic as the sizes allow."""
    place = tl.arange(0, BLOCK)
    if PAGE == 0:
        page = start
    elif PAGE % BLOCK == 0:
        page = tl.load(table + start // PAGE, start < end, 0)
    elif BLOCK % PAGE == 0:
        page = tl.load(table + start // PAGE + place // PAGE, place < end - start, 0)
    else:
        page = tl.load(table + (start + place) // PAGE, place < end - start, 0)
    return page


@triton.jit
def fold_keys(
    queries: tl.tuple,
    position: tl.tensor,
    lowest: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    scale: tl.tensor,
    store: tl.tuple,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """The merged part of keys `begin:end`, where `begin` starts a block and `scale` is in base 2.

    A query sees the keys up to its `position`, which is at least `lowest`. With a `store`, which
    holds pointers and their mask, each span's part is stored there instead. The strides are those
    of a page and of a key. As constants they save the registers that prefill lacks.

    With a `WINDOW`, a query sees only that many keys, and none before `oldest` is read.
    Without `v`, the values are the first piece of the keys.
    """
    ROWS: tl.constexpr = queries[0].shape[0]
    COLUMNS: tl.constexpr = pieces.padded(V_WIDTH)
    place, column = tl.arange(0, BLOCK), tl.arange(0, COLUMNS)[None, :]
    # One running total for each place in the block, so that the loop adds across no threads.
    whole, state = nothing(ROWS, 1, COLUMNS), nothing(ROWS, BLOCK, COLUMNS)
    # Pages are looked up a block ahead, or each block would wait for memory twice.
    coming = _pages(table, begin, end, PAGE, BLOCK)
    for start in range(begin, end, BLOCK):
        if (start // SPAN * SPAN == start) & (start > begin):
            whole = _close(whole, state, start // SPAN - 1, store)
            state = nothing(ROWS, BLOCK, COLUMNS)
        page, coming = tl.cast(coming, tl.int64), _pages(table, start + BLOCK, end, PAGE, BLOCK)
        slot = place
        if PAGE:
            slot = (place if BLOCK % PAGE == 0 else start + place) % PAGE
        inside = (place < end - start)[:, None]
        if WINDOW:
            inside &= (place >= oldest - start)[:, None]

        k_rows = k + (page * K_STRIDES[0] + slot.to(tl.int64) * K_STRIDES[1])
        keys = pieces.load(k_rows[:, None], inside, WIDTH)
        scores = pieces.inner(queries, keys) * scale
        if ROWS <= 16 or start + BLOCK - 1 > lowest:
            scores = tl.where(place[None, :] <= position - start, scores, float("-inf"))
        if WINDOW:
            scores = tl.where(place[None, :] > position - start - WINDOW, scores, float("-inf"))
        peak = tl.maximum(state[0], tl.max(scores, axis=1))
        decay, weights = tl.exp2(state[0] - peak)[:, None], tl.exp2(scores - peak[:, None])
        totals = tl.fma(state[1], decay, weights)
        if v is None:
            values = keys[0]
        else:
            v_rows = v + (page * V_STRIDES[0] + slot.to(tl.int64) * V_STRIDES[1])
            values = pieces.load_tile(v_rows[:, None], inside, column, V_WIDTH)
        mixed = tl.dot(weights.to(values.dtype), values, state[2] * decay, input_precision="ieee")
        state = peak, totals, mixed
    return _close(whole, state, (end - 1) // SPAN, store)
