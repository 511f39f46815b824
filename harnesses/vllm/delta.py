"""The invariant delta rule layer. Importing this puts it in every model that vLLM builds later."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from harnesses.common.delta import Delta
from harnesses.vllm import compat
from harnesses.vllm.states import Recurrent


@QwenGatedDeltaNetAttention.register_oot
class InvariantDelta(Recurrent, QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM alone would keep it in float32, and a trainer has the model's dtype.
        self.A_log.data = self.A_log.data.to(self.dt_bias.dtype)
        compat.skip_delta_warmup()

    def mixer(self) -> Delta:
        parameters = self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight
        return Delta(*(parameter.data for parameter in parameters))

    @compat.may_take_output
    def forward(self, hidden_states: Tensor) -> Tensor:
        parts = [linear(hidden_states)[0] for linear in (self.in_proj_qkvz, self.in_proj_ba)]
        return self.out_proj(self.mix(torch.cat(parts, 1)))[0]
