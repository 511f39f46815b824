"""Qwen3 with routed experts."""

from pydantic import AliasChoices, Field, NonNegativeInt

from certify.core.spec import Block, MoE
from certify.families.base import TINY, Size
from certify.families.qwen3 import DENSE, FULL, Qwen3

SPARSE = DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}


class Qwen3Moe(Qwen3):
    num_hidden_layers: Size = Field(24, le=10_000)
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    presets = {
        "tiny-moe": {
            **SPARSE,
            **TINY,
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
        },
        "qwen3-30b-a3b": {
            **SPARSE,
            **FULL,
            "num_hidden_layers": 48,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
    }

    def slides(self, layer: int) -> bool:
        return True

    def feed_forward(self, layer: int) -> Block:
        skipped = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if skipped or not self.num_experts:
            return super().feed_forward(layer)
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return MoE(*sizes, "swiglu", self.norm_topk_prob)
