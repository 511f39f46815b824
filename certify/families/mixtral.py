"""Mixtral: Mistral with routed experts, which its checkpoints name in their own way."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from certify.core.spec import Block, ModelSpec, MoE, Names
from certify.families.base import TINY, Size
from certify.families.mistral import Mistral

NAMES = Names(
    blocks=(("input_layernorm", "self_attn"), ("post_attention_layernorm", "block_sparse_moe")),
    expert=("w1", "w3", "w2"),
)


class Mixtral(Mistral):
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 1_000_000.0
    sliding_window: int | None = None
    num_local_experts: Size = Field(
        8, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Size = 2
    router_jitter_noise: float = 0.0

    presets = {
        "tiny-mixtral": {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            **TINY,
            "intermediate_size": 160,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        }
    }

    def feed_forward(self, layer: int) -> Block:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoE(*sizes, "swiglu", normalize=True)

    def spec(self) -> ModelSpec:
        return replace(super().spec(), names=NAMES)

    def variants(self) -> dict[str, Any]:
        return super().variants() | {"router_jitter_noise": self.router_jitter_noise}
