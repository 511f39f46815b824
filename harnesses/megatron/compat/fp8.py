"""Megatron's and Transformer Engine's own FP8 weights, and what their modules compute in."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.inference.quantization import utils
from megatron.core.inference.quantization.mxfp8_tensor import MXFP8Tensor
from torch import Tensor

from harnesses.kernels.mxfp8 import Mxfp8Tensor

# By class: `inference_optimized` layers have an MXFP8Tensor of Megatron's own.
STORAGE = {"MXFP8Tensor": "mxfp8", "Float8BlockwiseQTensor": "blockwise"}
RECIPES = {"MXFP8BlockScaling": "mxfp8", "Float8BlockScaling": "blockwise"}


def stored_format(weight: Any) -> str | None:
    return STORAGE.get(type(weight).__name__)


def formats(linear: Any) -> tuple[str, str]:
    """What a Transformer Engine linear stores, and what its last forward pass computed in."""
    weight = linear.weight0 if hasattr(linear, "weight0") else linear.weight
    if isinstance(weight, MXFP8Tensor):
        return "mxfp8", "mxfp8"
    recipe = type(linear.fp8_meta["recipe"]).__name__ if linear.fp8 else "bf16"
    return stored_format(weight) or "bf16", RECIPES.get(recipe, recipe)


def convert_for_inference(network: Any) -> None:
    """Replace Transformer Engine's MXFP8 weights, which `inference_optimized` cannot read."""
    backend = utils.resolve_mxfp8_backend(network.config.inference_grouped_gemm_backend)
    utils.quantize_model_to_mxfp8(network, backend=backend)


@dataclass
class Fp8Weight:
    """A block's scale may span the tensors that a weight fuses, so it is quantised whole."""

    module: Any
    name: str
    _staged: Tensor | None = None
    _missing: int = 0

    def read(self) -> Tensor:
        weight = getattr(self.module, self.name)
        if isinstance(weight, MXFP8Tensor):
            return Mxfp8Tensor(weight.data, weight.scale.view(torch.uint8).flatten()).read()
        return weight.dequantize(dtype=torch.bfloat16).detach()

    @torch.no_grad()
    def write(self, dim: int, places: Tensor, values: Tensor) -> None:
        """`index_copy_`, which takes effect once every place has been written."""
        if not len(places):
            return
        weight = getattr(self.module, self.name)
        if self._staged is None:
            self._staged, self._missing = values.new_empty(weight.shape), weight.shape[dim]
        self._staged.index_copy_(dim, places, values)
        self._missing -= len(places)
        if self._missing:
            return
        weight.copy_(self._staged)  # In place, since CUDA graphs hold addresses.
        # The optimizer takes its float32 masters from this copy.
        if (unrounded := getattr(weight, "_high_precision_init_val", None)) is not None:
            unrounded.copy_(self._staged)
        self._staged = None
