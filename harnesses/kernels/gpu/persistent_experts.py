"""The experts' matmuls for many rows on Hopper, with the bits of the general kernels.

One program stays on each SM. Four of its warps load, two groups of four each multiply half of a
tile, and four more finish the previous tile meanwhile. All walk the same tiles, expert by expert.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from harnesses.kernels.gpu import expert_tiles as tiles
from harnesses.kernels.gpu.expert_tiles import COLUMNS, HALF, ROWS
from harnesses.kernels.gpu.hopper import at, barriers, mma, on_hopper, signal, wait, wait_for_reuse
from harnesses.kernels.gpu.launch import MULTIPROCESSORS, ceil_div, launch
from harnesses.kernels.gpu.persistent_matmul import add_last, copyable, corner

MOST_GENERAL_ROWS = 384  # Of an average expert.
DEPTH, STAGES = gl.constexpr(64), gl.constexpr(4)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Activation(NamedTuple):
    """It makes the matmul a layer's first, which gathers its rows. The second scatters them."""

    kind: str | None = None
    limit: float | None = None
    interleaved: bool = False
    top_k: int = 0


@gluon.jit
def _load(
    ring: tl.tuple, work: tl.tuple, x: tl.tuple, weight: tma.tensor_descriptor, TOP_K: gl.constexpr
) -> None:
    """With `TOP_K`, `x` is a pointer and the stride of its rows. Otherwise it is a descriptor."""
    inputs, weights, ready, free = ring
    _, _, experts, across, steps, order = work
    LAYOUT: gl.constexpr = tiles.coalesced(DEPTH)
    tile, turn = gl.program_id(0), gl.cast(0, gl.uint32)
    for expert in range(experts):
        first, end, down = tiles.rows_of(work, expert)
        while tile < down * across:
            top, left = corner(tile, down, across)
            top = first + top * ROWS
            if TOP_K:
                row = gl.minimum(top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), end - 1)
                source = x[0] + (gl.load(order + row) // TOP_K).to(gl.int64)[:, None] * x[1]
                source += gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
            for k in range(0, steps * DEPTH, DEPTH):
                done, target = at(ready, turn), at(inputs, turn)
                wait_for_reuse(free, turn)
                mbarrier.expect(done, 2 * DEPTH * (COLUMNS if TOP_K else COLUMNS + ROWS))
                place = expert * weights.shape[1], left * weights.shape[2], k
                tma.async_copy_global_to_shared(weight, place, done, at(weights, turn))
                if TOP_K:
                    async_copy.async_copy_global_to_shared(target, source + k)
                    async_copy.mbarrier_arrive(done, increment_count=False)
                else:
                    tma.async_copy_global_to_shared(x, (top, k), done, target)
                turn += 1
            tile += gl.num_programs(0)
        tile -= down * across
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _product(ring: tl.tuple, turn: gl.tensor, steps: gl.tensor, WHICH: gl.constexpr) -> tl.tuple:
    inputs, weights, ready, free = ring
    # An instruction of 256 columns needs more registers than sixteen warps start with.
    total = gl.zeros((HALF, COLUMNS), gl.float32, mma(COLUMNS // 2))
    gl.assume(steps > 0)
    for step in range(steps):
        wait(ready, turn)
        x = at(inputs, turn).slice(WHICH * HALF, HALF)
        weight = at(weights, turn).reshape((COLUMNS, DEPTH)).permute((1, 0))
        total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, is_async=True)])
        if step > 0:
            signal(free, turn - 1)
        turn += 1
    total = warpgroup_mma_wait(0, [total])
    signal(free, turn - 1)
    return total, turn


@gluon.jit
def _multiply(
    ring: tl.tuple,
    results: tl.tuple,
    work: tl.tuple,
    bias: gl.tensor,
    size: gl.tensor,
    WHICH: gl.constexpr,
) -> None:
    """A tile's columns are one or two runs of the weight's rows, each from a part of `size`."""
    RUNS: gl.constexpr = ring[1].shape[1]
    RUN: gl.constexpr = COLUMNS // RUNS
    buffer, written, read = results
    _, _, experts, across, steps, _ = work
    tile, turn, half = gl.program_id(0), gl.cast(0, gl.uint32), gl.cast(WHICH, gl.uint32)
    for expert in range(experts):
        down = tiles.rows_of(work, expert)[2]
        while tile < down * across:
            total, turn = _product(ring, turn, steps, WHICH)
            if bias is not None:
                place, left = tiles.along(total, 1)[None, :], corner(tile, down, across)[1]
                run, column = expert * RUNS + place // RUN, left * RUN + place % RUN
                total = add_last(total, gl.load(bias + run * size + column, column < size, 0.0))
            if half > 0:
                wait(read, half - 1)
            buffer.store(total.to(buffer.dtype))
            signal(written, half)
            tile, half = tile + gl.num_programs(0), half + 2
        tile -= down * across


@gluon.jit(
    do_not_specialize=["rows", "experts", "across", "steps"],
    do_not_specialize_on_alignment=["offsets", "probs"],
)
def _persistent_experts(
    out: gl.tensor,
    x: tl.tuple,
    weight: tma.tensor_descriptor,
    bias: gl.tensor,
    late_bias: gl.tensor,
    probs: gl.tensor,
    order: gl.tensor,
    offsets: gl.tensor,
    rows: gl.tensor,
    experts: gl.tensor,
    across: gl.tensor,
    steps: gl.tensor,
    columns: gl.tensor,
    TOP_K: gl.constexpr,
    KIND: gl.constexpr,
    LIMIT: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    RUNS: gl.constexpr = weight.block_type.shape[0]
    ring = (
        gl.allocate_shared_memory(DTYPE, (STAGES, ROWS, DEPTH), _SWIZZLED),
        gl.allocate_shared_memory(DTYPE, (STAGES, RUNS, COLUMNS // RUNS, DEPTH), weight.layout),
        barriers(STAGES, 128 + 1 if TOP_K else 1),  # Each thread reports the rows that it gathers.
        barriers(STAGES, 2),
    )
    # The two halves take turns in one buffer, which leaves room for a fourth stage.
    buffer = gl.allocate_shared_memory(DTYPE, (HALF, COLUMNS), _SWIZZLED)
    results = buffer, barriers(2, 1), barriers(2, 1)
    work, size = (offsets, rows, experts, across, steps, order), columns * (PARTS // RUNS)
    gl.warp_specialize(
        [
            (_multiply, (ring, results, work, bias, size, 0)),
            (_multiply, (ring, results, work, bias, size, 1)),
            (
                tiles.finish,
                (results, work, out, columns, late_bias, probs, KIND, LIMIT, PARTS, RUNS),
            ),
            (_load, (ring, work, x, weight, TOP_K)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[168, 120, 56],
    )


def suits(x: torch.Tensor, weight: torch.Tensor, rows: int) -> bool:
    """Whether the experts fill their tiles, and Triton will see that all rows are aligned."""
    experts, size, depth = weight.shape
    if rows <= MOST_GENERAL_ROWS * experts or size < COLUMNS.value or not on_hopper(x):
        return False
    aligned = depth % DEPTH.value == x.stride(0) % 16 == 0 and weight.is_contiguous()
    return aligned and copyable(x, weight.flatten(0, 1))


def persistent_experts(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    order: torch.Tensor | None,
    probs: torch.Tensor | None,
    activation: Activation | None = None,
) -> torch.Tensor:
    """Fill `out` as `grouped_matmul` does or, with an `activation`, as `experts`' first product."""
    (experts, size, depth), (rows, columns) = weight.shape, out.shape
    kind, limit, interleaved, top_k = activation or Activation()
    runs = 1 if interleaved else size // columns
    weight_tiles = TensorDescriptor.from_tensor(
        weight.view(experts * runs, -1, depth),
        [runs, COLUMNS.value // runs, DEPTH.value],
        gl.NVMMASharedLayout(128, 16, rank=3),
    )
    source = (x, x.stride(0))
    if not activation:
        source = TensorDescriptor.from_tensor(x, [ROWS.value, DEPTH.value], _SWIZZLED.value)
    biases = (bias, None) if activation or probs is None else (None, bias)
    launch(
        _persistent_experts,
        MULTIPROCESSORS,
        out,
        *(source, weight_tiles, *biases, probs, order, offsets, rows, experts),
        *(ceil_div(size, COLUMNS.value), depth // DEPTH.value, columns),
        *(top_k, kind, limit, size // columns),
    )
    return out
