"""The invariant forward pass of a layer with a recurrent state: Mamba2, or the gated delta rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.common.delta import Delta
from harnesses.common.mamba import Mamba
from harnesses.common.mixer import Mixer, States
from harnesses.kernels import Kernels, StateBatch
from harnesses.transformers import compat
from harnesses.transformers.attention import Unpadding
from harnesses.transformers.dtypes import cast


@dataclass
class Recurrent:
    kernels: Kernels
    spec: ModelSpec

    def mamba(self, module: Any, x: Tensor, **inputs: Any) -> Tensor:
        convolution = module.conv1d.weight, module.conv1d.bias
        parameters = *convolution, module.A_log, module.D, module.dt_bias, module.norm.weight
        return self._mix(module, Mamba(*map(cast, parameters)), module.in_proj(x), inputs)

    def delta_rule(self, module: Any, hidden_states: Tensor, **inputs: Any) -> Tensor:
        parameters = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
        parts = [getattr(module, name)(hidden_states) for name in compat.DELTA_PROJECTIONS]
        return self._mix(module, Delta(*map(cast, parameters)), torch.cat(parts, -1), inputs)

    def _mix(self, module: Any, mixer: Mixer, projected: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Padding never reaches the state, and is zeros in the output projection's input."""
        unpadding: Unpadding = inputs["unpadding"]
        batch, cache = StateBatch(unpadding.batch.query_offsets), compat.cache_of(inputs)
        if cache is not None and batch.count != len(projected):
            raise ValueError("a cache has one state for each row: pack with use_cache=False")
        layer = None if cache is None else cache.layers[module.layer_idx]
        states = None if layer is None else self._states(layer, mixer, projected)

        def mix(part: Mixer, whole: Tensor) -> Tensor:
            rows = whole.transpose(0, 1)[unpadding.queries]
            mixed = whole.new_zeros((len(projected), len(whole), part.width))
            mixed[unpadding.queries] = part.mix(self.kernels, self.spec, rows, batch, states)
            return mixed.transpose(0, 1)

        mixed = mixer.across(unpadding.context, self.spec, projected.transpose(0, 1), mix)
        return module.out_proj(mixed.transpose(0, 1))

    def _states(self, layer: Any, mixer: Mixer, projected: Tensor) -> States:
        if compat.recurrent_states(layer) is None:
            compat.set_recurrent_states(layer, *mixer.zeros(self.spec, len(projected), projected))
        compat.count_recurrent_columns(layer, projected.shape[1])
        return compat.recurrent_states(layer)
