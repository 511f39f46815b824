"""One matmul for each expert's rows."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.linear import linear_backward
from harnesses.kernels.partials import Gather, reduce_partials
from harnesses.kernels.record import Arguments, Draws, Operator


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies rows `offsets[e]:offsets[e + 1]` of `x[rows, K]` by `weight[e].T`.

    `weight` is [E, N, K] and `offsets` is int32[E + 1]. Each row has exactly the bits of `linear`
    with its expert's weight. Rows from `offsets[E]` on are zeros.
    """
    _check(x, weight, offsets)
    operands = unit_stride(x), unit_stride(weight), unit_stride(offsets)
    return differentiable(backend(x).grouped_matmul, _backward, *operands)


def _unfused(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`grouped_linear` as one call of `linear` for each expert with rows. Waits for the device."""
    _check(x, weight, offsets)
    out = x.new_zeros((x.shape[0], weight.shape[1]))
    weights = weight.unbind()  # Indexing would make a gradient of all experts for each of them.
    for expert, rows in _groups(offsets):
        out[rows] = linear(x[rows], weights[expert], None)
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
    operands = unit_stride(x), unit_stride(weight), offsets
    return differentiable(_reduced, _backward, *operands, slices, gather)


def _reduced(
    x: Tensor, weight: Tensor, offsets: Tensor, slices: int, gather: Gather | None
) -> Tensor:
    partials = x.new_zeros((slices, x.shape[0], weight.shape[1]), dtype=torch.float32)
    for expert, rows in _groups(offsets):
        pairs = zip(x[rows].chunk(slices, 1), weight[expert].chunk(slices, 1), strict=True)
        for partial, pair in zip(partials, pairs, strict=True):
            partial[rows] = backend(x).matmul(*pair, None, torch.float32)
    return reduce_partials("experts", partials, None, x.dtype, gather)


def _check(x: Tensor, weight: Tensor, offsets: Tensor) -> None:
    check("grouped_linear: x", x, ("rows", "K"))
    check("grouped_linear: weight", weight, ("E", "N", x.shape[1]), (x.dtype,), beside=x)
    check("grouped_linear: offsets", offsets, (weight.shape[0] + 1,), (torch.int32,), beside=x)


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
    if x.is_cuda and x.dtype == torch.bfloat16 and len(x) and _aligned(weight):
        grad, ends = grad.contiguous(), offsets[1:].clone()
        # PyTorch does not write the rows after the last expert's.
        unowned = torch.arange(len(x), device=x.device)[:, None] >= offsets[-1]
        grad_x = grouped_mm(grad, weight, offs=ends).masked_fill_(unowned, 0)
        return grad_x, grouped_mm(grad.T, x.contiguous(), offs=ends)
    grad_x, grad_weight = torch.zeros_like(x), torch.zeros_like(weight)
    for expert, rows in _groups(offsets):
        grad_x[rows], grad_weight[expert] = linear_backward(grad[rows], x[rows], weight[expert])[:2]
    return grad_x, grad_weight


def _reference(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Each expert's weight is widened in its turn, since all at once may not fit."""
    parts = zip(x.split(offsets.diff().tolist()), weight, strict=True)
    return torch.cat([rows @ own.to(x.dtype).T for rows, own in parts if len(rows)])


def _sample(draw: Draws, rows: int, inner: int, outer: int, count: int) -> Arguments:
    x, weight = draw.operands(rows, count, outer, inner)
    owners = draw.integers(count, rows).sort().values
    offsets = torch.searchsorted(owners, torch.arange(count + 1, device=draw.device))
    return {"x": x, "weight": weight, "offsets": offsets.int()}


OPERATOR = Operator(
    *(grouped_linear, ("x",), _reference, _sample),
    mxfp8=True,
    parts=("linear",),
    unfused=_unfused,
    stacked=("weight",),
)
