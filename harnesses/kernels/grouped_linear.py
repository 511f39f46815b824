"""One matmul for each expert's rows."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.linear import linear_backward
from harnesses.kernels.partials import Gather, reduce_partials
from harnesses.kernels.record import Arguments, Draws, Operator


def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Multiplies rows `offsets[e]:offsets[e + 1]` of `x[rows, K]` by `weight[e].T`.

    `weight` is [E, N, K], `offsets` is int32[E + 1] and `bias` is [E, N]. Each row has exactly the
    bits of `linear` with its expert's weight and bias. Rows from `offsets[E]` on are zeros.
    """
    _check(x, weight, offsets, bias)
    return differentiable(_forward, _biased_backward, unit_stride(x), weight, offsets, bias)


def _forward(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    """A transposed weight is copied in here, so that autograd keeps the view and not the copy."""
    bias = None if bias is None else bias.contiguous()
    return backend(x).grouped_matmul(x, unit_stride(weight), unit_stride(offsets), bias)


def _unfused(
    linear: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`grouped_linear` as one call of `linear` for each expert with rows. Waits for the device."""
    _check(x, weight, offsets, bias)
    out = x.new_zeros((x.shape[0], weight.shape[1]))
    weights = weight.unbind()  # Indexing would make a gradient of all experts for each of them.
    for expert, rows in _groups(offsets):
        out[rows] = linear(x[rows], weights[expert], None if bias is None else bias[expert])
    return out


def row_parallel_grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, slices: int, gather: Gather | None
) -> Tensor:
    """`grouped_linear` with each row's bits from `row_parallel_linear`. Waits for the device."""
    _check(x, weight, offsets)
    if slices < 1 or x.shape[1] % slices:
        raise ValueError(
            f"experts: slices={slices} does not divide I={x.shape[1]}. Use a positive divisor."
        )
    return differentiable(_reduced, _backward, unit_stride(x), weight, offsets, slices, gather)


def _reduced(
    x: Tensor, weight: Tensor, offsets: Tensor, slices: int, gather: Gather | None
) -> Tensor:
    partials = x.new_zeros((slices, x.shape[0], weight.shape[1]), dtype=torch.float32)
    for expert, rows in _groups(offsets):
        pairs = zip(
            x[rows].chunk(slices, 1), unit_stride(weight[expert]).chunk(slices, 1), strict=True
        )
        for partial, pair in zip(partials, pairs, strict=True):
            partial[rows] = backend(x).matmul(*pair, None, torch.float32)
    return reduce_partials("experts", partials, None, x.dtype, gather)


def _check(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> None:
    check("grouped_linear: x", x, ("rows", "K"))
    check("grouped_linear: weight", weight, ("E", "N", x.shape[1]), (x.dtype,), beside=x)
    check("grouped_linear: offsets", offsets, (weight.shape[0] + 1,), (torch.int32,), beside=x)
    check("grouped_linear: bias", bias, weight.shape[:2], beside=x)


def _groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end:
            yield expert, slice(start, end)


def _aligned(weight: Tensor) -> bool:
    """Whether the rows of all operands start at multiples of 16 bytes, as `grouped_mm` needs."""
    sizes = weight.data_ptr() % 16, weight.shape[1] % 8, weight.shape[2] % 8
    return weight.is_contiguous() and not any(sizes)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    weight = unit_stride(weight)
    if x.is_cuda and x.dtype == torch.bfloat16 and len(x) and _aligned(weight):
        grad, ends = grad.contiguous(), offsets[1:].clone()
        # PyTorch does not write the rows after the last expert's.
        unowned = torch.arange(len(x), device=x.device)[:, None] >= offsets[-1]
        grad_x = functional.grouped_mm(grad, weight, offs=ends).masked_fill_(unowned, 0)
        return grad_x, functional.grouped_mm(grad.T, x.contiguous(), offs=ends)
    grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
    for expert, rows in _groups(offsets):
        grad_x[rows], grad_weight[expert] = linear_backward(grad[rows], x[rows], weight[expert])[:2]
    return grad_x, grad_weight


def _biased_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    grad_bias = None if bias is None else sum_by_expert(grad, offsets)
    return *_backward(grad, x, weight, offsets), None, grad_bias


def sum_by_expert(rows: Tensor, offsets: Tensor) -> Tensor:
    """In float32. `index_add` would use atomics on a GPU, and reruns would differ."""
    return torch.segment_reduce(rows.float(), "sum", offsets=offsets.long(), unsafe=True)


def _reference(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each expert's weight is widened in its turn, since all at once may not fit."""
    return torch.cat(
        [
            functional.linear(x[rows], weight[e].to(x.dtype), None if bias is None else bias[e])
            for e, rows in _groups(offsets)
        ]
    )


def _sample(
    draw: Draws, rows: int, inner: int, outer: int, count: int, biased: bool = False
) -> Arguments:
    x, weight = draw.operands(rows, count, outer, inner)
    owners = draw.integers(count, rows).sort().values
    offsets = torch.searchsorted(owners, torch.arange(count + 1, device=draw.device))
    arguments = {"x": x, "weight": weight, "offsets": offsets.int()}
    return arguments | ({"bias": draw.bias(count, outer)} if biased else {})


OPERATOR = Operator(
    *(grouped_linear, ("x",), _reference, _sample),
    mxfp8=True,
    parts=("linear",),
    unfused=_unfused,
    stacked=("weight",),
)
