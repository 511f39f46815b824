"""The invariant forward pass of a linear, which may have an adapter, or DTensor's TP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from harnesses.common.forwards import as_rows
from harnesses.kernels import Kernels
from harnesses.kernels.partials import Exchange
from harnesses.transformers import lora
from harnesses.transformers.dtypes import cast


@dataclass
class Linears:
    kernels: Kernels
    slices: int | None  # Of a row-parallel linear's K, over all ranks. None is one for each.

    def forward(self, row_parallel: bool, module: Any, x: Tensor) -> Tensor:
        weight, bias = cast(module.weight), cast(module.bias)
        factors = lora.factors(module, "weight", lambda it: it.to(weight.dtype))
        if isinstance(weight, DTensor):
            return self._sharded(row_parallel, cast(x), weight, bias, factors)
        return _apply(self._kernel(row_parallel), cast(x), weight, bias, factors)

    def _kernel(self, row_parallel: bool, group: Any = None) -> Callable[..., Tensor]:
        """The ranks of `group` share K."""
        if not row_parallel:
            return self.kernels.linear
        ranks = group.size() if group else 1
        if (slices := self.slices or ranks) % ranks:
            raise ValueError(f"slices={slices} is no multiple of the TP size, {ranks}.")
        reduction = (slices // ranks, Exchange(group)) if ranks > 1 else (slices,)
        return lambda *operands: self.kernels.row_parallel_linear(*operands, *reduction)

    def _sharded(
        self, row_parallel: bool, x: Any, weight: DTensor, bias: Any, factors: lora.Factors | None
    ) -> DTensor:
        """`ColwiseParallel` or `RowwiseParallel` has made `x` a DTensor, and takes one back."""
        mesh, columns = weight.device_mesh, Shard(x.dim() - 1)
        across_k = weight.placements == (Shard(1),)
        expected = (columns,) if across_k else (Replicate(),)
        if (
            getattr(x, "placements", None) != expected
            or not (row_parallel if across_k else weight.placements == (Shard(0),))
            or weight.shape[across_k] % mesh.size()
        ):
            raise ValueError(
                f"A linear's weight is a DTensor of shape {list(weight.shape)}, placed as "
                f"{weight.placements}. The invariant stack covers even shards, by ColwiseParallel, "
                "and by RowwiseParallel for o_proj, down_proj and out_proj."
            )
        group = mesh.get_group()
        factors = factors and factors.shard(group, across_k)
        rows = x.to_local(grad_placements=None if across_k else [Partial()])
        parameters = weight.to_local(), None if bias is None else bias.to_local()
        kernel = self._kernel(row_parallel, group if across_k else None)
        y = _apply(kernel, rows, *parameters, factors)
        return DTensor.from_local(y, mesh, [Replicate() if across_k else columns])


def tp_group(linear: Any) -> Any:
    """The ranks that its outputs are dealt to, if it is column-parallel."""
    weight = linear.weight
    return weight.device_mesh.get_group() if isinstance(weight, DTensor) else None


def own_rows(linear: Any) -> Tensor:
    """This rank's rows of the weight, with any adapter merged in, for a block that reads it."""
    linear = linear.get_base_layer() if lora.is_wrapper(linear) else linear
    weight = cast(linear.weight)
    factors = lora.factors(linear, "weight", lambda it: it.to(weight.dtype))
    if group := tp_group(linear):
        weight, factors = weight.to_local(), factors and factors.shard(group, across_k=False)
    return factors.merged(weight) if factors else weight


def _apply(
    kernel: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factors: lora.Factors | None,
) -> Tensor:
    y = (partial(factors.linear, kernel) if factors else kernel)(as_rows(x), weight, bias)
    # As torch's linear does: changing a view in place would drop FSDP2's backward hook.
    return torch.ops.aten._unsafe_view(y.contiguous(), (*x.shape[:-1], y.shape[1]))
