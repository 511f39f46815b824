"""The invariant forward pass of a Mamba2 mixer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import Mamba2, ModelSpec
from harnesses.common.mamba import Mamba, States
from harnesses.kernels import Kernels, StateBatch
from harnesses.transformers import compat
from harnesses.transformers.attention import Unpadding
from harnesses.transformers.dtypes import cast


@dataclass
class MambaMixer:
    kernels: Kernels
    spec: ModelSpec

    def forward(self, module: Any, x: Tensor, *, unpadding: Unpadding, **inputs: Any) -> Tensor:
        """Padding never reaches the state, and is zeros in the output projection's input."""
        batch, cache = StateBatch(unpadding.batch.query_offsets), compat.cache_of(inputs)
        if cache is not None and batch.count != len(x):
            raise ValueError("a Mamba cache has one state for each row: pack with use_cache=False")
        states = None if cache is None else self._states(module, cache, x)
        convolution = module.conv1d.weight, module.conv1d.bias
        parameters = *convolution, module.A_log, module.D, module.dt_bias, module.norm.weight
        mamba = Mamba(*map(cast, parameters))

        def mix(layer: Mamba, whole: Tensor) -> Tensor:
            rows = whole.transpose(0, 1)[unpadding.queries]
            mixed = x.new_zeros((len(x), len(whole), len(layer.norm_weight)))
            mixed[unpadding.queries] = layer.mix(self.kernels, self.spec, rows, batch, states)
            return mixed.transpose(0, 1)

        projected = module.in_proj(x).transpose(0, 1)
        mixed = mamba.across(unpadding.context, self.spec, projected, mix)
        return module.out_proj(mixed.transpose(0, 1))

    def _states(self, module: Any, cache: Any, x: Tensor) -> States:
        block, layer = self.spec.blocks(Mamba2)[0], cache.layers[module.layer_idx]
        if compat.mamba_states(layer) is None:
            conv = x.new_zeros((len(x), len(module.conv1d.weight), block.taps))
            shape = len(x), block.heads, block.head_size, block.state_size
            compat.set_mamba_states(layer, conv, x.new_zeros(shape, dtype=torch.float32))
        compat.count_mamba_columns(layer, x.shape[1])
        return compat.mamba_states(layer)
