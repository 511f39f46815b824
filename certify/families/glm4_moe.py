"""GLM-4.5 and its successors: partial RoPE, a sigmoid router with groups, and a shared expert."""

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt

from certify.core.spec import MLP, Attention, Block, MoE
from certify.families.base import TINY, Size, Transformer


class Glm4Moe(Transformer):
    num_hidden_layers: Size = Field(46, le=10_000)
    intermediate_size: Size = 10_944
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    vocab_size: Size = 151_552
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False

    first_k_dense_replace: NonNegativeInt = 1
    n_routed_experts: Size = Field(
        128, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 1408
    n_shared_experts: NonNegativeInt = 1
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    presets = {
        "tiny-glm": {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": "glm4_moe",
            **TINY,
            "attention_bias": True,
            "use_qk_norm": True,
            "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1,
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
        }
    }

    def attention(self, **variants: Any) -> Attention:
        return super().attention(qk_norm=self.use_qk_norm, qkv_bias=self.attention_bias)

    def feed_forward(self, layer: int) -> Block:
        if layer < self.first_k_dense_replace:
            return super().feed_forward(layer)
        return MoE(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            "swiglu",
            self.norm_topk_prob,
            router="sigmoid",
            scale=self.routed_scaling_factor,
            shared=MLP(self.moe_intermediate_size * self.n_shared_experts, "swiglu"),
            groups=self.n_group,
            top_groups=self.topk_group,
        )

    def variants(self) -> dict[str, Any]:
        size, rest = divmod(self.n_routed_experts, self.n_group)
        room = (
            self.topk_group <= self.n_group and size * self.topk_group >= self.num_experts_per_tok
        )
        return super().variants() | {
            "partial RoPE": False,
            "n_shared_experts=0": not self.n_shared_experts,
            f"n_group={self.n_group} with topk_group={self.topk_group}": (
                rest or size < 2 or not room
            ),
        }
