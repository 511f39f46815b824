"""The invariant forward passes of the modules that only a Nemotron-H hybrid has."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harnesses.common.mamba import OPERATORS, Mamba, States
from harnesses.kernels import Kernels, StateBatch
from harnesses.transformers import compat
from harnesses.transformers.attention import Unpadding
from harnesses.transformers.dtypes import cast


@dataclass
class HybridForwards:
    kernels: Kernels
    config: Any

    def by_kind(self) -> dict[str, Any]:
        """Each kind of module's forward pass, and the operators that it calls."""
        return {
            "Mamba2Mixer": (self.mamba, OPERATORS),
            "NemotronHMLP": (self.mlp, ["squared_relu"]),
            "NemotronHExperts": (self.experts, ["experts", "combine"]),
        }

    def mamba(self, module: Any, x: Tensor, *, unpadding: Unpadding, **inputs: Any) -> Tensor:
        """Padding never reaches the state, and is zeros in the output projection's input."""
        batch, cache = StateBatch(unpadding.batch.query_offsets), compat.cache_of(inputs)
        if cache is not None and batch.count != len(x):
            raise ValueError("a Mamba cache has one state for each row: pack with use_cache=False")
        states = None if cache is None else self._states(module, cache, x)
        convolution = module.conv1d.weight, module.conv1d.bias
        parameters = *convolution, module.A_log, module.D, module.dt_bias, module.norm.weight
        mamba = Mamba(*map(cast, parameters))
        rows = module.in_proj(x)[unpadding.queries]
        mixed = x.new_zeros((*x.shape[:2], len(mamba.norm_weight)))
        mixed[unpadding.queries] = mamba.mix(self.kernels, self.config, rows, batch, states)
        return module.out_proj(mixed)

    def _states(self, module: Any, cache: Any, x: Tensor) -> States:
        config, layer = self.config, cache.layers[module.layer_idx]
        if compat.mamba_states(layer) is None:
            conv = x.new_zeros((len(x), len(module.conv1d.weight), config.conv_kernel))
            shape = len(x), config.mamba_num_heads, config.mamba_head_dim, config.ssm_state_size
            compat.set_mamba_states(layer, conv, x.new_zeros(shape, dtype=torch.float32))
        compat.count_mamba_columns(layer, x.shape[1])
        return compat.mamba_states(layer)

    def mlp(self, module: Any, x: Tensor) -> Tensor:
        up = module.up_proj(x)
        return module.down_proj(self.kernels.squared_relu(up.flatten(0, -2)).view(up.shape))

    def experts(self, module: Any, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        weights = cast(module.up_proj), cast(module.down_proj)
        return self.kernels.combine(self.kernels.experts(x, ids, probs, *weights, "squared_relu"))


def narrow_routers(model: Any) -> None:
    """Megatron keeps a router's weight in the model's dtype, and newer Transformers in float32."""
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if compat.module_kind(module) == "TopKRouter":
            module.weight.data = module.weight.data.to(dtype)
