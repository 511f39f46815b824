"""The invariant Mamba2 layer. Importing this puts it in every model that vLLM builds later."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader

from harnesses.common.mamba import Mamba
from harnesses.vllm.states import Recurrent


@MambaMixer2.register_oot
class InvariantMixer(Recurrent, MambaMixer2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM would keep -exp(A_log), rounded by whichever `exp` the device has.
        self.A.data = self.A.data.to(self.D.dtype)
        self.A.weight_loader = sharded_weight_loader(0)

    def mixer(self) -> Mamba:
        convolution = self.conv1d.weight, self.conv1d.bias
        parameters = *convolution, self.A, self.D, self.dt_bias, self.norm.weight
        return Mamba(*(parameter.data for parameter in parameters))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.out_proj(self.mix(self.in_proj(hidden_states)[0]))[0]
