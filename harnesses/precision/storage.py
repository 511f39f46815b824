"""Give a model's parameters their precision, and read and write them whatever they store."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from certify.protocol import UsageError
from harnesses.kernels.mxfp8 import BLOCK, Mxfp8Tensor
from harnesses.kernels.mxfp8_linear import Mxfp8Weight, mxfp8_of
from harnesses.precision.modules import module_weights


@torch.no_grad()
def quantise_modules(network: Any, modules: Mapping[str, str], masters: bool) -> None:
    """Make `modules` compute in MXFP8, each storing what the map says.

    A stored parameter gives up its BF16 memory, unless an optimizer needs it: `masters`.
    """
    for path, parameters in module_weights(network).items():
        if path not in modules:
            continue
        if (width := parameters[0].shape[-1]) % BLOCK:
            raise UsageError(
                f"{path} has K={width} on a rank, and MXFP8 needs a multiple of {BLOCK}. Leave it "
                "in BF16, or use less tensor parallelism."
            )
        _mark(parameters, stores=modules[path] == "mxfp8", experts=".experts." in path)
        for parameter in parameters:
            if (stored := storage_of(parameter)) is not None:
                stored.write(parameter.detach())
                if not masters:
                    parameter.data = placeholder(parameter, parameter.shape)


def _mark(parameters: Sequence[Any], stores: bool, experts: bool) -> None:
    def weight(*shape: int) -> Mxfp8Weight:
        return Mxfp8Weight(Mxfp8Tensor.zeros(shape, parameters[0].device) if stores else None)

    if experts and parameters[0].dim() == 2:  # Each expert is a parameter of its own.
        stack = weight(len(parameters), *parameters[0].shape)
        for index, parameter in enumerate(parameters):
            parameter.mxfp8 = Mxfp8Weight(stack.stored and stack.stored[index], stack)
    else:
        for parameter in parameters:
            parameter.mxfp8 = weight(*parameter.shape)


def placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor without memory. It reads as NaN, so a product that misses the storage fails."""
    return like.new_full((), torch.nan).expand(*shape)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 0


def lies_in(view: Tensor, parameter: Tensor) -> bool:
    size = 1 if is_placeholder(parameter) else parameter.nbytes
    return not parameter.is_meta and 0 <= view.data_ptr() - parameter.data_ptr() < size


def storage_of(parameter: Tensor) -> Mxfp8Tensor | None:
    mxfp8 = mxfp8_of(parameter)
    return None if mxfp8 is None else mxfp8.stored


@torch.no_grad()
def requantise(network: Any) -> None:
    """Bring the storage up to date with the masters, once they have changed."""
    for parameter in network.parameters():
        if (stored := storage_of(parameter)) is not None and not is_placeholder(parameter):
            stored.write(parameter.detach())


def read(parameter: Tensor) -> Tensor:
    stored = storage_of(parameter)
    return parameter.detach() if stored is None else stored.read()


def write(parameter: Tensor, dim: int, places: Tensor, values: Tensor) -> None:
    """`index_copy_` for a matrix. MXFP8 storage takes only whole rows."""
    stored = storage_of(parameter)
    if stored is not None:
        stored.write(values, places if dim == 0 else None)
    if stored is None or not is_placeholder(parameter):
        parameter.detach().index_copy_(dim, places, values)
