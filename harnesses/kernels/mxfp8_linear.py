"""MXFP8 matmuls, emulated by the ordinary ones.

A parameter carries its precision with it, so an engine calls `linear`, `row_parallel_linear` and
`experts` as it does in BF16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harnesses.kernels.gradients import differentiable
from harnesses.kernels.mxfp8 import Mxfp8Tensor, round_to_mxfp8


@dataclass
class Mxfp8Weight:
    """The `mxfp8` attribute of a parameter whose matmuls are in MXFP8."""

    stored: Mxfp8Tensor | None  # None quantises the parameter's own values for each matmul.
    experts: "Mxfp8Weight | None" = None  # The stack of which this is one expert.
    products: int = 0

    def values(self, parameter: Tensor) -> Tensor:
        return round_to_mxfp8(parameter) if self.stored is None else self.stored.read()

    def operands(self) -> tuple[Tensor, Tensor]:
        """The stored data and scales, for one matmul that reads them itself."""
        assert self.stored is not None
        self.products += 1
        return self.stored.data, self.stored.scale


def mxfp8_of(parameter: Tensor) -> Mxfp8Weight | None:
    return getattr(parameter, "mxfp8", None)


def with_mxfp8(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`matmul`, on operands that are rounded to MXFP8 along K if its weight asks for that.

    A row's scales depend on that row alone, and BF16 holds the rounded values, so the result is as
    invariant as `matmul`. Gradients pass straight through both roundings.
    """

    def run(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        mxfp8 = mxfp8_of(weight)
        if mxfp8 is None:
            return matmul(x, weight, *args, **kwargs)
        mxfp8.products += 1
        x = differentiable(round_to_mxfp8, _straight_through, x)
        values = differentiable(mxfp8.values, _straight_through, weight)
        # Saving the values for the backward pass would keep a BF16 copy of every weight.
        place = _place(values)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: None if _place(tensor) == place else tensor,
            lambda tensor: mxfp8.values(weight.detach()) if tensor is None else tensor,
        ):
            return matmul(x, values, *args, **kwargs)

    return run


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _straight_through(grad: Tensor, *_: Any) -> tuple[Tensor]:
    return (grad,)
