"""A matmul whose bits do not depend on how many ranks share K."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from harnesses.kernels.dispatch import backend, unit_stride
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.linear import OPERATOR as LINEAR
from harnesses.kernels.linear import check_linear, linear, linear_backward
from harnesses.kernels.partials import Gather, reduce_partials
from harnesses.kernels.record import Arguments, Draws


def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    slices: int = 1,
    gather: Gather | None = None,
) -> Tensor:
    """`linear` over `slices` equal slices of this rank's K, reduced in a fixed order.

    Each slice gives a float32 partial, with the same bits whether it is cut from a wide matrix or
    is a rank's whole shard. `gather` maps this rank's partials [slices, rows, N] to all ranks'
    partials in rank order; the gradient treats it as an all-reduce. Partials are added from left
    to right in float32, then the bias, and the sum is rounded once. One slice without `gather` is
    exactly `linear`. An `Exchange` as `gather` gives the same bits, and sends less.
    """
    if slices == 1 and gather is None:
        return linear(x, weight, bias)
    check_linear("row_parallel_linear", x, weight, bias)
    if slices < 1 or x.shape[1] % slices:
        raise ValueError(
            f"row_parallel_linear: slices={slices} does not divide K={x.shape[1]}. "
            "Use a positive divisor."
        )
    operands = unit_stride(x), unit_stride(weight), bias
    return differentiable(_forward, linear_backward, *operands, slices, gather)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, slices: int, gather: Gather | None
) -> Tensor:
    pairs = zip(x.tensor_split(slices, 1), weight.tensor_split(slices, 1), strict=True)
    partials = [backend(x).matmul(*pair, None, torch.float32) for pair in pairs]
    stacked = torch.stack(partials) if slices > 1 else partials[0][None]  # Stacking copies.
    return reduce_partials("row_parallel_linear", stacked, bias, x.dtype, gather)


def _unfused(
    linear: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    slices: int = 1,
    gather: Gather | None = None,
) -> Tensor:
    if slices == 1 and gather is None:
        return linear(x, weight, bias)
    # `linear` rounds to the dtype, so it cannot supply float32 partials.
    return row_parallel_linear(x, weight, bias, slices, gather)


def _sample(draw: Draws, rows: int, inner: int, outer: int, slices: int) -> Arguments:
    return LINEAR.sample(draw, rows, inner, outer) | {"slices": slices}


OPERATOR = replace(
    LINEAR, function=row_parallel_linear, sample=_sample, parts=("linear",), unfused=_unfused
)
