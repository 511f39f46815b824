"""The arithmetic of `online_softmax` in the layouts of `attention_prefill`'s reducers.

Their `rows` are the scale, each row's position, and the lowest of those.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from harnesses.kernels.gpu.exp import LOG2_E
from harnesses.kernels.gpu.hopper import mma
from harnesses.kernels.gpu.online_softmax import FLOOR
from harnesses.kernels.gpu.prefill_loader import HALF, KEYS
from harnesses.kernels.gpu.tree import tree_sum

BY_ROW = gl.constexpr(gl.SliceLayout(1, mma(KEYS)))  # Of one value for each row.


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((HALF, COLUMNS), gl.float32, mma(COLUMNS))


@gluon.jit
def floor() -> gl.tensor:
    return gl.full((HALF,), FLOOR, gl.float32, BY_ROW)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    column = gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]
    return column.broadcast_to(like.shape)


@gluon.jit
def weigh(
    scores: gl.tensor, peak: gl.tensor, totals: gl.tensor, start: gl.tensor, rows: tl.tuple
) -> tl.tuple:
    scale, position, lowest = rows
    scores *= scale
    if start + KEYS - 1 > lowest:
        place = gl.arange(0, KEYS, gl.SliceLayout(0, mma(KEYS)))[None, :]
        scores = gl.where(place <= (position - start)[:, None], scores, float("-inf"))
    higher = gl.maximum(peak, gl.max(scores, 1))
    decay, weights = gl.exp2(peak - higher), gl.exp2(scores - higher[:, None])
    return higher, gl.fma(totals, by_row(decay, totals), weights), decay, weights


@gluon.jit
def add_up(totals: gl.tensor) -> gl.tensor:
    return gl.convert_layout(tree_sum(totals).reshape(HALF), BY_ROW)


@gluon.jit
def merge_totals(
    peak: gl.tensor, total: gl.tensor, own_peak: gl.tensor, own_total: gl.tensor
) -> tl.tuple:
    """The merged peak and total, and the factors that `merge_values` takes."""
    higher = gl.maximum(peak, own_peak)
    old, new = gl.exp2(peak - higher), gl.exp2(own_peak - higher)
    return higher, gl.fma(total, old, own_total * new), (old, new)


@gluon.jit
def merge_values(earlier: gl.tensor, own: gl.tensor, factors: tl.tuple) -> gl.tensor:
    return gl.fma(earlier, by_row(factors[0], own), own * by_row(factors[1], own))


@gluon.jit
def quotient(
    mixed: gl.tensor, peak: gl.tensor, total: gl.tensor, position: gl.tensor, sinks: gl.tensor
) -> gl.tensor:
    """`sinks` points to each row's."""
    if sinks is not None:
        total += gl.exp2(gl.load(sinks).to(gl.float32) * LOG2_E - peak)
    inverse = gl.where(position >= 0, gl.div_rn(gl.full_like(total, 1.0), total), 0.0)
    return gl.fma(mixed, by_row(inverse, mixed), gl.zeros_like(mixed))
