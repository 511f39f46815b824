"""A recipe for the accuracy check's stock model. It shares no arithmetic with the kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from certify.protocol import Fp8
from harnesses.precision.modules import module_path
from harnesses.precision.storage import lies_in

# The rows × columns that share a scale, in activations and in weights.
BLOCKS = {"mxfp8": ((1, 32), (1, 32)), "blockwise": ((1, 128), (128, 128))}


def by_definition(x: Tensor, block: tuple[int, int] = (1, 32)) -> Tensor:
    """`x` rounded to FP8: each block is scaled by 2^ceil(log2(amax / 448)) into E4M3."""
    (height, width), (rows, columns) = x.shape[-2:], block
    padded = pad(x, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(-1, (padded.shape[-1] // columns, columns))
    blocks = blocks.unflatten(-3, (padded.shape[-2] // rows, rows))
    largest = blocks.abs().amax((-3, -1), keepdim=True).double().clamp(min=448 * 2.0**-126)
    scale = (largest / 448).log2().ceil().exp2().float()
    values = (blocks / scale).to(torch.float8_e4m3fn).float().mul_(scale)
    return values.reshape(padded.shape)[..., :height, :width].to(x.dtype)


class RoundedLinears(TorchFunctionMode):
    """While it is entered, a product rounds both operands if `plan` has its weight."""

    def __init__(self, network: Any, plan: Fp8) -> None:
        super().__init__()
        self.activations, self.weights = (
            partial(by_definition, block=block) for block in BLOCKS[plan.format]
        )
        modules = plan.modules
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
            weight = self.weights(weight) if name == "linear" else self.weights(weight.mT).mT
            args = self.activations(x), weight, *rest
        return func(*args, **(kwargs or {}))

    def _quantised(self, weight: Tensor) -> bool:
        return any(lies_in(weight, getattr(owner, leaf)) for owner, leaf in self.places)
