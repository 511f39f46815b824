"""An MoE layer's feed-forward networks in three launches, with the bits of their separate parts."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harnesses.kernels.gpu.activations import activate
from harnesses.kernels.gpu.grouped_matmul import (
    choose_tile,
    find_rows,
    grouped_matmul,
    worth_copying,
)
from harnesses.kernels.gpu.launch import ceil_div, launch, next_power_of_two
from harnesses.kernels.gpu.matmul import dot_in_order
from harnesses.kernels.gpu.mxfp8 import round_to_mxfp8, rounded
from harnesses.kernels.gpu.mxfp8_matmul import dot_with_mxfp8, scale_words
from harnesses.kernels.gpu.persistent_experts import Activation, persistent_experts, suits
from harnesses.kernels.gpu.persistent_matmul import add_last


@triton.jit
def _owners(
    ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, first: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    """Each slot's local expert. Other ranks' experts count as one more. Past the end it is -1."""
    local = tl.load(ids + slot, slot < slots, 0) - first
    return tl.where(slot < slots, tl.where((local < 0) | (local > experts), experts, local), -1)


@triton.jit(do_not_specialize=["slots", "first", "experts"], do_not_specialize_on_alignment=["ids"])
def _sort_slots(
    order: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    experts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort, in which each program places the slots of one expert, lane by lane."""
    expert = tl.program_id(0)
    earlier, counts = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        owners = _owners(ids, start + tl.arange(0, BLOCK), slots, first, experts)
        earlier += ((owners >= 0) & (owners < expert)).to(tl.int32)
        counts += (owners == expert).to(tl.int32)
    offset = tl.sum(earlier)
    tl.store(offsets + expert, offset)
    place = offset + tl.cumsum(counts, 0) - counts
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = _owners(ids, slot, slots, first, experts) == expert
        tl.store(order + place, slot, mine)
        place += mine.to(tl.int32)


@triton.jit(do_not_specialize=["slots", "experts"], do_not_specialize_on_alignment=["probs"])
def _first_product(
    hidden: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    weight_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    probs: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    inner: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    weight_stride: tl.tensor,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = BLOCK_N // PARTS
    across = tl.cdiv(inner, WIDTH)
    expert, row, real = find_rows(
        offsets, slots, experts, tl.program_id(0) // across, GROUPS, BLOCK_M
    )
    if expert >= experts:
        return
    slot = tl.load(order + row, real, 0).to(tl.int64)
    start = tl.program_id(0) % across * WIDTH
    x += slot // TOP_K * x_stride
    # A gate and its factor are neighbouring columns, which one thread holds.
    place = tl.arange(0, BLOCK_N)
    weight_row = tl.minimum(start + place // PARTS, inner - 1)
    if INTERLEAVED:
        weight_row = weight_row * PARTS + place % PARTS
    else:
        weight_row += place % PARTS * inner
    if weight_tiles is None:
        weight += expert.to(tl.int64) * expert_stride + weight_row.to(tl.int64) * weight_stride
        if scales is None:
            total = dot_in_order(x, real, weight, depth, BLOCK_K, WHOLE_BLOCKS)
        else:
            words = scale_words(scales, expert, weight_row, PARTS * inner, depth)
            total = dot_with_mxfp8(x, real, weight, words, depth, WHOLE_BLOCKS)
        total = tl.reshape(total, (BLOCK_M, WIDTH, PARTS))
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        tl.assume(depth > 0)
        for k in range(0, depth, BLOCK_K):
            a = tl.load(x[:, None] + k + tl.arange(0, BLOCK_K)[None, :], real[:, None], 0.0)
            if INTERLEAVED:
                b = weight_tiles.load([expert, start * PARTS, k]).reshape(BLOCK_N, BLOCK_K)
            else:
                b = weight_tiles.load([expert * PARTS, start, k]).reshape(BLOCK_N, BLOCK_K)
            total = tl.dot(a, b.T, total)
        if INTERLEAVED:
            total = tl.reshape(total, (BLOCK_M, WIDTH, PARTS))
        else:
            total = tl.permute(tl.reshape(total, (BLOCK_M, PARTS, WIDTH)), (0, 2, 1))
    if bias is not None:
        term = tl.load(bias + expert * PARTS * inner + weight_row)
        total = add_last(total, tl.reshape(term, (1, WIDTH, PARTS)))
    total = total.to(hidden.dtype.element_ty).to(tl.float32)
    if PARTS == 2:
        gate, up = tl.split(total)
        value = activate(gate, up, KIND, LIMIT)
    else:
        value = activate(tl.reshape(total, (BLOCK_M, WIDTH)), None, KIND, LIMIT)
    value *= tl.load(probs + slot, real, 0.0)[:, None]
    if scales is not None:
        value = rounded(value.to(tl.bfloat16))
    column = start + tl.arange(0, WIDTH)[None, :]
    tl.store(hidden + row[:, None] * inner + column, value, real[:, None] & (column < inner))


def _activate_product(
    hidden: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    order: torch.Tensor,
    probs: torch.Tensor,
    activation: Activation,
    scales: torch.Tensor | None,
) -> None:
    (count, size, width), (slots, inner) = weight.shape, hidden.shape
    (kind, limit, interleaved, top_k), parts = activation, size // inner
    tile, tiles = choose_tile(slots, count, weight.itemsize), None
    if scales is None and width % tile.depth == 0 and worth_copying(tile, x, weight):
        runs = 1 if interleaved else parts  # Of neighbouring rows of the weight, in a tile.
        shape = [runs, tile.columns // runs, tile.depth]
        tiles = TensorDescriptor.from_tensor(weight.view(count * runs, -1, width), shape)
    launch(
        _first_product,
        min(slots, ceil_div(slots, tile.rows) + count) * ceil_div(inner, tile.columns // parts),
        *(hidden, x, weight, scales, tiles, bias, probs, order, offsets, slots, count, inner),
        *(width, x.stride(0), *weight.stride()[:2], top_k, parts, kind, limit, interleaved),
        *(next_power_of_two(count + 1), tile.rows, tile.columns, tile.depth),
        width % tile.depth == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=128 if tile.warps == 8 else None,  # So that an SM holds two programs.
    )


def experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    probs: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    first_expert: int,
    scales: tuple[torch.Tensor, torch.Tensor] | None = None,
    b1: torch.Tensor | None = None,
    b2: torch.Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
) -> torch.Tensor:
    """[rows, k, H]. The first matmul gathers its rows and activates; the second scatters them.

    With a `limit` the activation is `clamped_swiglu`, and otherwise `w1`'s shape says which it is.
    With `scales`, the weights are MXFP8 data, and each matmul's input is rounded to MXFP8.
    """
    s1, s2 = scales or (None, None)
    if scales:
        x = round_to_mxfp8(x.contiguous())
    (count, width, inner), slots = w2.shape, ids.numel()
    order, offsets = (x.new_empty(size, dtype=torch.int32) for size in (slots, count + 1))
    block = 256 if slots <= 512 else 4096
    sorting = order, offsets, ids.contiguous(), slots, first_expert, count, block
    launch(_sort_slots, count + 1, *sorting, num_warps=2 if block == 256 else 16)

    hidden, probs = x.new_empty((slots, inner)), probs.contiguous()
    kind = "clamped_swiglu" if limit else "squared_relu" if w1.shape[1] == inner else "swiglu"
    activation = Activation(kind, limit, interleaved, ids.shape[1])
    arguments = hidden, x, w1, offsets, None if b1 is None else b1.contiguous(), order, probs
    if suits(x, w1, slots):
        persistent_experts(*arguments, activation)
    else:
        _activate_product(*arguments, activation, s1)
    shares = None if b2 is None else probs
    return grouped_matmul(hidden, w2, offsets, b2, order, s2, shares).view(*ids.shape, width)
