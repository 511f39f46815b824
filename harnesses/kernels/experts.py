"""The feed-forward networks of an MoE layer."""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from harnesses.kernels.dispatch import INDICES, backend, check, unit_stride
from harnesses.kernels.gradients import differentiable, needs_gradient
from harnesses.kernels.grouped_linear import OPERATOR as GROUPED
from harnesses.kernels.grouped_linear import grouped_linear, row_parallel_grouped_linear
from harnesses.kernels.mxfp8_linear import Mxfp8Weight, mxfp8_of, with_mxfp8
from harnesses.kernels.partials import Gather
from harnesses.kernels.record import Arguments, Draws, Operator
from harnesses.kernels.squared_relu import OPERATOR as SQUARED_RELU
from harnesses.kernels.squared_relu import squared_relu
from harnesses.kernels.swiglu import OPERATOR as SWIGLU
from harnesses.kernels.swiglu import swiglu

_PARTS = "linear", "grouped_linear", "swiglu", "squared_relu"


def experts(
    x: Tensor,
    ids: Tensor,
    probs: Tensor,
    w1: Tensor,
    w2: Tensor,
    activation: str = "swiglu",
    first_expert: int = 0,
    slices: int = 1,
    gather: Gather | None = None,
) -> Tensor:
    """Runs each row of `x[rows, H]` through its experts `ids[rows, k]`, giving [rows, k, H].

    The first matmul, by `w1[E, 2I, H]` (gate, then up; [E, I, H] for "squared_relu"), is rounded
    to the dtype. The activation and `probs[rows, k]` are applied together in float32 and rounded
    once. The second matmul, by `w2[E, H, I]`, is unweighted and rounded to the dtype.

    The weights are those of the E experts from `first_expert` on, and other experts' slots are
    zeros. The forward pass never waits for the device, so a CUDA graph can capture it.

    For expert tensor parallelism, `slices` and `gather` reduce the second matmul as they do in
    `row_parallel_linear`. That waits for the device.
    """
    parts = with_mxfp8(grouped_linear), swiglu, squared_relu, True
    return experts_from(*parts, x, ids, probs, w1, w2, activation, first_expert, slices, gather)


def experts_from(
    grouped_linear: Callable[..., Tensor],
    swiglu: Callable[..., Tensor],
    squared_relu: Callable[..., Tensor],
    fuse: bool,
    x: Tensor,
    ids: Tensor,
    probs: Tensor,
    w1: Tensor,
    w2: Tensor,
    activation: str = "swiglu",
    first_expert: int = 0,
    slices: int = 1,
    gather: Gather | None = None,
) -> Tensor:
    """`experts`, made of the given operators. With `fuse`, a GPU may do without them."""
    if activation not in ("swiglu", "squared_relu"):
        raise ValueError(f"experts: unknown activation {activation!r}. Use swiglu or squared_relu.")
    gated = activation == "swiglu"
    check("experts: x", x, ("rows", "H"))
    rows, width = x.shape
    check("experts: ids", ids, (rows, "k"), INDICES, beside=x)
    check("experts: probs", probs, ids.shape, (torch.float32,), beside=x)
    check("experts: w2", w2, ("E", width, "I"), (x.dtype,), beside=x)
    count, _, inner = w2.shape
    check("experts: w1", w1, (count, 2 * inner if gated else inner, width), (x.dtype,), beside=x)

    whole = slices == 1 and gather is None
    # The fused kernels keep nothing for a backward pass.
    if fuse and whole and x.is_cuda and w2.numel() and not needs_gradient(x, probs, w1, w2):
        gpu, routed = backend(x), (unit_stride(x), ids, probs)
        first, second = mxfp8_of(w1), mxfp8_of(w2)
        if not first and not second:
            return gpu.experts(*routed, unit_stride(w1), unit_stride(w2), first_expert)
        if _stores(first) and _stores(second) and gpu.reads_mxfp8(x, ids.numel(), count):
            data, scales = zip(first.operands(), second.operands(), strict=True)
            return gpu.experts(*routed, *data, first_expert, scales)

    local = ids.flatten() - first_expert
    # Slots of other ranks' experts sort after the last offset, where grouped_linear gives zeros.
    owners, order = local.masked_fill(local < 0, count).sort(stable=True)
    bounds = torch.arange(count + 1, dtype=owners.dtype, device=x.device)
    offsets = torch.searchsorted(owners, bounds, out_int32=True)
    sorted_probs = probs.flatten().index_select(0, order)
    sorted_rows = differentiable(_spread, _spread_backward, x, order, ids.shape[1])

    hidden = grouped_linear(sorted_rows, w1, offsets)
    if gated:
        hidden = swiglu(hidden[:, :inner], hidden[:, inner:], sorted_probs)
    else:
        hidden = squared_relu(hidden, sorted_probs)
    if whole:
        outputs = grouped_linear(hidden, w2, offsets)
    else:
        outputs = with_mxfp8(row_parallel_grouped_linear)(hidden, w2, offsets, slices, gather)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).view(*ids.shape, width)


def _spread(x: Tensor, order: Tensor, k: int) -> Tensor:
    return x.index_select(0, order // k)


def _spread_backward(grad: Tensor, x: Tensor, order: Tensor, k: int) -> list[Tensor]:
    """`index_select`'s own adds a row's k gradients with atomics on a GPU, so reruns differ."""
    slots = torch.empty_like(grad).index_copy_(0, order, grad)
    return [slots.view(len(x), k, x.shape[1]).sum(1)]


def _stores(mxfp8: Mxfp8Weight | None) -> TypeGuard[Mxfp8Weight]:
    return mxfp8 is not None and mxfp8.stored is not None


def _reference(
    x: Tensor, ids: Tensor, probs: Tensor, w1: Tensor, w2: Tensor, activation: str
) -> Tensor:
    owners, order = ids.flatten().long().sort()
    offsets = pad(owners.bincount(minlength=len(w1)).cumsum(0), (1, 0))
    hidden = GROUPED.reference(x[order // ids.shape[1]], w1, offsets)
    shares = probs.flatten()[order]
    if activation == "swiglu":
        hidden = SWIGLU.reference(*hidden.chunk(2, -1), shares)
    else:
        hidden = SQUARED_RELU.reference(hidden, shares)
    return GROUPED.reference(hidden, w2, offsets)[order.argsort()].unflatten(0, ids.shape)


def _sample(
    draw: Draws, rows: int, width: int, inner: int, count: int, top_k: int, activation: str
) -> Arguments:
    x, w1 = draw.operands(rows, count, inner * (2 if activation == "swiglu" else 1), width)
    ids = draw.uniform(rows, count).topk(top_k).indices.sort().values.int()
    w2 = draw.normal(count, width, inner, scale=inner**-0.5)
    probs = draw.uniform(rows, top_k)
    return {"x": x, "ids": ids, "probs": probs, "w1": w1, "w2": w2, "activation": activation}


OPERATOR = Operator(
    experts, ("x", "ids", "probs"), _reference, _sample, parts=_PARTS, stacked=("w1", "w2")
)
