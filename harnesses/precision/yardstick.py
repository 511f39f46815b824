"""A recipe for the accuracy check's stock model. It shares no arithmetic with the kernels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harnesses.precision.modules import module_path
from harnesses.precision.storage import lies_in


def by_definition(x: Tensor) -> Tensor:
    """`x` rounded to MXFP8: blocks of 32, scaled by 2^ceil(log2(amax / 448)) into E4M3."""
    blocks = x.unflatten(-1, (x.shape[-1] // 32, 32))
    largest = blocks.abs().amax(-1, keepdim=True).double().clamp(min=448 * 2.0**-126)
    scale = (largest / 448).log2().ceil().exp2().float()
    values = (blocks / scale).to(torch.float8_e4m3fn).float().mul_(scale)
    return values.flatten(-2).to(x.dtype)


class RoundedLinears(TorchFunctionMode):
    """While it is entered, a product rounds both operands if its weight is of `modules`."""

    def __init__(self, network: Any, modules: Mapping[str, str]) -> None:
        super().__init__()
        names = (name for name, _ in network.named_parameters() if module_path(name) in modules)
        # The reference brings each layer's parameters anew, so they are looked up when used.
        self.places = [
            (network.get_submodule(owner), leaf)
            for owner, _, leaf in (name.rpartition(".") for name in names)
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (name == "linear" or "grouped_mm" in name) and self._quantised(args[1]):
            x, weight, *rest = args
            weight = by_definition(weight) if name == "linear" else by_definition(weight.mT).mT
            args = by_definition(x), weight, *rest
        return func(*args, **(kwargs or {}))

    def _quantised(self, weight: Tensor) -> bool:
        return any(lies_in(weight, getattr(owner, leaf)) for owner, leaf in self.places)
