"""The feed-forward networks of an MoE layer."""

from collections.abc import Callable, Mapping
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from harnesses.kernels.clamped_swiglu import OPERATOR as CLAMPED_SWIGLU
from harnesses.kernels.clamped_swiglu import check_limit
from harnesses.kernels.dispatch import INDICES, backend, check, unit_stride
from harnesses.kernels.expert_bias import add_weighted_bias
from harnesses.kernels.gradients import differentiable, needs_gradient
from harnesses.kernels.grouped_linear import OPERATOR as GROUPED
from harnesses.kernels.grouped_linear import grouped_linear, row_parallel_grouped_linear
from harnesses.kernels.mxfp8_linear import Mxfp8Weight, mxfp8_of, with_mxfp8
from harnesses.kernels.partials import Gather
from harnesses.kernels.record import Arguments, Draws, Operator, weighted
from harnesses.kernels.squared_relu import OPERATOR as SQUARED_RELU
from harnesses.kernels.swiglu import OPERATOR as SWIGLU

ACTIVATIONS = {"swiglu": SWIGLU, "squared_relu": SQUARED_RELU, "clamped_swiglu": CLAMPED_SWIGLU}
_PARTS = "linear", "grouped_linear", *ACTIVATIONS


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
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    limit: float = 7.0,
    interleaved: bool = True,
) -> Tensor:
    """Runs each row of `x[rows, H]` through its experts `ids[rows, k]`, giving [rows, k, H].

    The first matmul, by `w1[E, 2I, H]` plus `b1[E, 2I]`, is rounded to the dtype. Its columns are
    the gate and then up, and "squared_relu" has just I. "clamped_swiglu" alone reads `limit`, and
    `interleaved`, which says that the gate and up alternate instead. The activation and
    `probs[rows, k]` are applied together in float32 and rounded once. The second matmul, by
    `w2[E, H, I]`, is unweighted and rounded to the dtype. With `b2[E, H]`, `probs * b2` is added to
    that in float32, with no fused multiply-add, and the sum is rounded again.

    The weights are those of the E experts from `first_expert` on, and other experts' slots are
    zeros. The forward pass never waits for the device, so a CUDA graph can capture it.

    For expert tensor parallelism, `slices` and `gather` reduce the second matmul as they do in
    `row_parallel_linear`. That waits for the device. Each rank passes all of `b2` and gets its
    whole gradient, while the ranks' gradients of `x` and `probs` must be summed.
    """
    activations = {name: record.function for name, record in ACTIVATIONS.items()}
    options = activation, first_expert, slices, gather, b1, b2, limit, interleaved
    return experts_from(
        with_mxfp8(grouped_linear), activations, True, x, ids, probs, w1, w2, *options
    )


def experts_from(
    grouped_linear: Callable[..., Tensor],
    activations: Mapping[str, Callable[..., Tensor]],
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
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    limit: float = 7.0,
    interleaved: bool = True,
) -> Tensor:
    """`experts`, made of the given operators. With `fuse`, a GPU may do without them."""
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"experts: unknown activation {activation!r}. Use {', '.join(ACTIVATIONS)}."
        )
    check("experts: x", x, ("rows", "H"))
    rows, width = x.shape
    check("experts: ids", ids, (rows, "k"), INDICES, beside=x)
    check("experts: probs", probs, ids.shape, (torch.float32,), beside=x)
    check("experts: w2", w2, ("E", width, "I"), (x.dtype,), beside=x)
    count, _, inner = w2.shape
    check("experts: w1", w1, (count, _columns(activation, inner), width), (x.dtype,), beside=x)
    check("experts: b1", b1, w1.shape[:2], beside=x)
    check("experts: b2", b2, w2.shape[:2], beside=x)
    check_limit("experts", limit)
    clamped = activation == "clamped_swiglu"

    whole = slices == 1 and gather is None
    # The fused kernels keep nothing for a backward pass.
    if fuse and whole and x.is_cuda and w2.numel() and not needs_gradient(x, probs, w1, w2, b1, b2):
        gpu, routed = backend(x), (unit_stride(x), ids, probs)
        options = b1, b2, float(limit) if clamped else None, clamped and interleaved
        first, second = mxfp8_of(w1), mxfp8_of(w2)
        if not first and not second:
            return gpu.experts(
                *routed, unit_stride(w1), unit_stride(w2), first_expert, None, *options
            )
        if _stores(first) and _stores(second) and gpu.reads_mxfp8(x, ids.numel(), count):
            data, scales = zip(first.operands(), second.operands(), strict=True)
            return gpu.experts(*routed, *data, first_expert, scales, *options)

    local = ids.flatten() - first_expert
    # Slots of other ranks' experts sort after the last offset, where grouped_linear gives zeros.
    owners, order = local.masked_fill(local < 0, count).sort(stable=True)
    bounds = torch.arange(count + 1, dtype=owners.dtype, device=x.device)
    offsets = torch.searchsorted(owners, bounds, out_int32=True)
    sorted_probs = probs.flatten().index_select(0, order)
    sorted_rows = differentiable(_spread, _spread_backward, x, order, ids.shape[1])

    # A replacement need not take a bias that the model lacks.
    hidden = grouped_linear(sorted_rows, w1, offsets, **({} if b1 is None else {"bias": b1}))
    hidden = _activate(
        activations[activation], activation, hidden, sorted_probs, limit, interleaved
    )
    if whole:
        outputs = grouped_linear(hidden, w2, offsets)
    else:
        outputs = with_mxfp8(row_parallel_grouped_linear)(hidden, w2, offsets, slices, gather)
    if b2 is not None:
        outputs = add_weighted_bias(outputs, sorted_probs, b2, owners, offsets, gather)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).view(*ids.shape, width)


def _columns(activation: str, inner: int) -> int:
    return inner if activation == "squared_relu" else 2 * inner


def _activate(
    function: Callable[..., Tensor],
    activation: str,
    hidden: Tensor,
    probs: Tensor,
    limit: float,
    interleaved: bool,
) -> Tensor:
    if activation == "clamped_swiglu":
        gate, up = (hidden[:, ::2], hidden[:, 1::2]) if interleaved else hidden.tensor_split(2, 1)
        return function(gate, up, probs, limit=limit)
    if activation == "swiglu":
        return function(*hidden.tensor_split(2, 1), probs)
    return function(hidden, probs)


def _spread(x: Tensor, order: Tensor, k: int) -> Tensor:
    return x.index_select(0, order // k)


def _spread_backward(grad: Tensor, x: Tensor, order: Tensor, k: int) -> list[Tensor]:
    """`index_select`'s own adds a row's k gradients with atomics on a GPU, so reruns differ."""
    slots = torch.empty_like(grad).index_copy_(0, order, grad)
    return [slots.view(len(x), k, x.shape[1]).sum(1)]


def _stores(mxfp8: Mxfp8Weight | None) -> TypeGuard[Mxfp8Weight]:
    return mxfp8 is not None and mxfp8.stored is not None


def _reference(
    x: Tensor,
    ids: Tensor,
    probs: Tensor,
    w1: Tensor,
    w2: Tensor,
    activation: str,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    limit: float = 7.0,
) -> Tensor:
    owners, order = ids.flatten().long().sort()
    offsets = pad(owners.bincount(minlength=len(w1)).cumsum(0), (1, 0))
    hidden = GROUPED.reference(x[order // ids.shape[1]], w1, offsets, b1)
    shares = probs.flatten()[order]
    hidden = _activate(ACTIVATIONS[activation].reference, activation, hidden, shares, limit, True)
    outputs = GROUPED.reference(hidden, w2, offsets)
    if b2 is not None:
        outputs = outputs + weighted(b2[owners], shares)
    return outputs[order.argsort()].unflatten(0, ids.shape)


def _sample(
    draw: Draws,
    rows: int,
    width: int,
    inner: int,
    count: int,
    top_k: int,
    activation: str,
    biased: bool = False,
    limit: float | None = None,
) -> Arguments:
    x, w1 = draw.operands(rows, count, _columns(activation, inner), width)
    ids = draw.uniform(rows, count).topk(top_k).indices.sort().values.int()
    w2 = draw.normal(count, width, inner, scale=inner**-0.5)
    probs = draw.uniform(rows, top_k)
    arguments = {"x": x, "ids": ids, "probs": probs, "w1": w1, "w2": w2, "activation": activation}
    if biased:
        arguments |= {"b1": draw.bias(count, w1.shape[1]), "b2": draw.bias(count, width)}
    return arguments | ({} if limit is None else {"limit": limit})


OPERATOR = Operator(
    experts, ("x", "ids", "probs"), _reference, _sample, parts=_PARTS, stacked=("w1", "w2")
)
