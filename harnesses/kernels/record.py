"""The record of an operator, and what its reference and sample inputs are made of."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Operator:
    """What the stack, tracing and `certify kernels` know of an operator."""

    function: Callable[..., Any]
    rows: tuple[str, ...]  # The arguments with an entry for each row. The first is never None.
    reference: Callable[..., Any]  # Plain PyTorch at the inputs' dtype, and exact in float64.
    sample: Callable[..., Arguments]  # From `Draws`, a number of rows and a case's shape.
    _: KW_ONLY
    parts: tuple[str, ...] = ()  # The operators whose replacements also run inside it.
    unfused: Callable[..., Any] | None = None  # Runs if a part is replaced, given the parts first.
    mxfp8: bool = False  # A matmul of `x` and a `weight` that may ask for MXFP8.
    state: Callable[..., Tensor] | None = None  # Zeros, from a number of slots and the arguments.
    stacked: tuple[str, ...] = ()  # Experts' weights, which the reference widens one at a time.
    widened: bool = False  # Also checked in float32, since 16 bits hide most changes in its sums.
    loops: bool = False  # The reference loops over tokens, so it is timed in fewer calls.

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def sequential(self) -> bool:
        """Whether a row reads the earlier rows of its sequence."""
        return "batch" in self.signature.parameters


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def weighted(x: Tensor, probs: Tensor | None) -> Tensor:
    return x if probs is None else (x * probs[:, None]).to(x.dtype)


class Draws:
    """Seeded tensors for one sample."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.random = torch.Generator(device).manual_seed(0)

    def operands(self, rows: int, *shape: int) -> tuple[Tensor, Tensor]:
        """Odd rows of `x` cancel exactly against the weight, in scattered pairs of columns.

        What they give is the sum's rounding error alone, so nearly any other order of summation
        changes it. In an ordinary row, rounding to 16 bits hides that from most values.
        """
        width, half = shape[-1], shape[-1] // 2
        x, weight = self.normal(rows, width), self.normal(*shape, scale=width**-0.5)
        order = torch.randperm(half, generator=self.random, device=self.device)
        weight[..., half : 2 * half] = weight[..., order]
        cancelling = x[1::2]
        cancelling *= self.powers(*cancelling.shape, low=-4, high=5)
        cancelling[:, half : 2 * half], cancelling[:, 2 * half :] = -cancelling[:, order], 0
        return x, weight

    def bias(self, *shape: int) -> Tensor:
        """Its first half is zeros, since a bias hides the rounding errors that `operands` shows."""
        bias = self.normal(*shape, scale=0.5)
        bias[..., : shape[-1] // 2] = 0
        return bias

    def sequences(self, rows: int) -> Tensor:
        """Offsets of a long sequence between short ones."""
        return torch.tensor([0, 37, rows - 1, rows], dtype=torch.int32, device=self.device)

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.device)
        return empty.normal_(0, scale, generator=self.random)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, device=self.device)

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.random, device=self.device)

    def powers(self, *shape: int, low: int, high: int) -> Tensor:
        return (self.integers(high - low, *shape) + low).to(self.dtype).exp2()
