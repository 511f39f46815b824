"""What every operator does first: check its tensors, and find their device's back end."""

import importlib
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import overload

import torch
from torch import Tensor

from harnesses.kernels import cpu

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


def backend(x: Tensor) -> ModuleType:
    if x.is_cpu:
        return cpu
    if x.is_cuda:
        return _gpu()
    raise ValueError(f"The kernels have no back end for {x.device}. Use cpu or cuda.")


@cache
def _gpu() -> ModuleType:
    return importlib.import_module("harnesses.kernels.gpu")  # It imports Triton.


def check(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype] = FLOATS,
    beside: Tensor | None = None,
) -> None:
    """Refuses a tensor of another class, shape or dtype, or on another device than `beside`.

    A string in `shape` names a dimension of any size. None, an absent option, passes.
    """
    if tensor is None:
        return
    # Such a class, DTensor for one, wraps other tensors and has no memory of its own to read.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(
            f"{name} is a {type(tensor).__name__}, which the kernels cannot read. Pass a plain "
            "tensor: of a DTensor, its full_tensor(). DTensor tensor parallelism is not covered."
        )
    fits = tensor.dim() == len(shape)
    for size, wanted in zip(tensor.shape, shape, strict=False):
        fits = fits and (size == wanted or isinstance(wanted, str))
    if not fits:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}. Expected [{expected}].")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}. Expected {' or '.join(map(str, dtypes))}.")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}. Move it to {beside.device}.")


@overload
def unit_stride(tensor: Tensor) -> Tensor: ...
@overload
def unit_stride(tensor: None) -> None: ...
def unit_stride(tensor: Tensor | None) -> Tensor | None:
    """The tensor with a last stride of 1, which the back ends need. Copies only if it must."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()
