"""The arithmetic that the gated delta rule's two forward kernels share.

A token needs four float32 operations for each value of the state, and four numbers that do not
depend on the state. Those are computed beforehand, for all tokens at once.
"""

import torch
import triton
import triton.language as tl

from harnesses.kernels.gpu.exp import accurate_exp, softplus
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.tree import tree_sum

EPSILON = tl.constexpr(1e-6)
LANES = tl.constexpr(16)  # Rows of the state, keys and queries are tuples of tiles this wide.
FACTORS = tl.constexpr(4)  # The decay, and what scales the recalled value, the update and y.

_VALUES = 2048  # Of keys, in one program.


@triton.jit
def dot(h: tl.tuple, x: tl.tuple) -> tl.tensor:
    """Each lane accumulates its columns in order, and a tree adds the lanes: [rows, 1]."""
    total = h[0] * x[0]
    for tile in tl.static_range(1, len(h)):
        total = tl.fma(h[tile], x[tile], total)
    return tree_sum(total)


@triton.jit
def update(
    h: tl.tuple, k: tl.tuple, recalled: tl.tensor, v: tl.tensor, factors: tl.tuple
) -> tl.tuple:
    """The state after a token, from `recalled`, which is `dot(h, k)`."""
    decay, recall, write, _ = factors
    u = write * tl.fma(recall, recalled, v)
    after: tl.tuple = ()
    for tile in tl.static_range(len(h)):
        after += (tl.fma(u, k[tile], h[tile] * decay),)
    return after


@triton.jit
def _squares(
    x: tl.tuple, row: tl.tensor, group: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    n = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    values = tl.load(x[0] + row * x[1] + group * x[2] + n, inside & (n < SIZE), 0.0).to(tl.float32)
    return tree_sum(values * values) + EPSILON


@triton.jit(do_not_specialize=["count"])
def _factors(
    out: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, group, inside = index // GROUPS, index % GROUPS, index < count
    unit = tl.div_rn(1.0, tl.sqrt_rn(_squares(k, row, group, inside, SIZE)))
    scale = tl.div_rn(1.0, tl.sqrt_rn(_squares(q, row, group, inside, SIZE) * SIZE))

    member = tl.arange(0, triton.next_power_of_2(HEADS // GROUPS))[None, :]
    head, inside = group * (HEADS // GROUPS) + member, inside & (member < HEADS // GROUPS)
    shift = tl.load(dt_bias + head, inside, 0.0).to(tl.float32)
    step = softplus(tl.load(a[0] + row * a[1] + head, inside, 0.0).to(tl.float32) + shift)
    decay = accurate_exp(-accurate_exp(tl.load(a_log + head, inside, 0.0).to(tl.float32)) * step)
    gate = tl.load(b[0] + row * b[1] + head, inside, 0.0).to(tl.float32)
    found = decay, -decay * unit, tl.div_rn(1.0, 1.0 + accurate_exp(-gate)) * unit, scale
    for kind in tl.static_range(FACTORS):
        tl.store(out + (row * HEADS + head) * FACTORS + kind, found[kind], inside)


def token_factors(
    q: torch.Tensor,
    k: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
) -> torch.Tensor:
    """float32[tokens, heads, FACTORS]"""
    (tokens, groups, size), heads = k.shape, a.shape[1]
    out = a.new_empty((tokens, heads, FACTORS.value), dtype=torch.float32)
    block = ceil_div(_VALUES, next_power_of_two(size))
    launch(
        _factors,
        ceil_div(tokens * groups, block),
        out,
        *((it, *it.stride()[:-1]) for it in (q, k, a, b)),
        *(a_log, dt_bias, tokens * groups, heads, groups, size, block),
    )
    return out
