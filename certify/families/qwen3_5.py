"""Qwen3.5's text models: the gated delta rule in most layers, and gated attention in the rest."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from certify.core.spec import MLP, Attention, Block, DeltaRule, ModelSpec, MoE, Names
from certify.families.base import TINY, Size, Transformer, layer_type

NAMES = Names(shared_expert="shared_expert")
DELTA = "linear_attention"
ROPE = {"rope_type": "default", "rope_theta": 10_000_000.0, "partial_rotary_factor": 0.25}
SPARSE = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
TINY_DELTA = TINY | {
    "layer_types": [DELTA, "full_attention"] * 2,  # Each half can be a pipeline stage.
    "rope_parameters": ROPE,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}


class Qwen35(Transformer):
    intermediate_size: Size = 12_288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    vocab_size: Size = 248_320
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    attn_output_gate: bool = True  # Only some engines read it.

    layer_types: list[str] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    presets = {
        "tiny-deltanet-dense": {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            **TINY_DELTA,
        }
    }

    def attention(self, **variants: Any) -> Attention:
        bias = self.attention_bias
        return super().attention(qk_norm=True, qkv_bias=bias, output_bias=bias, gate=True)

    def rope_settings(self) -> dict[str, Any]:
        """On text, M-RoPE is plain RoPE."""
        return {key: it for key, it in super().rope_settings().items() if "mrope" not in key}

    def mixer(self, layer: int) -> Block:
        if layer_type(self.layer_types, layer, DELTA, self.full_attention_interval) != DELTA:
            return self.attention()
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        sizes = self.linear_key_head_dim, self.linear_value_head_dim
        return DeltaRule(*heads, *sizes, self.linear_conv_kernel_dim)

    def spec(self) -> ModelSpec:
        return replace(super().spec(), names=NAMES, norm_offset=True)

    def variants(self) -> dict[str, Any]:
        others = set(self.layer_types or ()) - {DELTA, "full_attention"}
        return super().variants() | {
            "partial RoPE": False,
            "attn_output_gate=false": not self.attn_output_gate,
            f"layers of type {', '.join(sorted(others))}": others,
            "value heads that the delta rule's key heads do not divide": (
                self.linear_num_value_heads % self.linear_num_key_heads
            ),
        }


class Qwen35Moe(Qwen35):
    num_hidden_layers: Size = Field(40, le=10_000)
    hidden_size: Size = 2048
    num_key_value_heads: Size | None = 2
    num_experts: Size = Field(
        256, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True  # Only some engines read it.

    presets = {
        "tiny-deltanet": {
            **SPARSE,
            **TINY_DELTA,
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 160,
        },
        "qwen3.5-35b-a3b": {
            **SPARSE,
            "num_hidden_layers": 40,
            "layer_types": [DELTA, DELTA, DELTA, "full_attention"] * 10,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "vocab_size": 248_320,
            "max_position_embeddings": 262_144,
            "rope_parameters": ROPE,
        },
    }

    def feed_forward(self, layer: int) -> Block:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared = MLP(self.shared_expert_intermediate_size, "swiglu")
        return MoE(*sizes, "swiglu", normalize=True, shared=shared, shared_gate=True)

    def variants(self) -> dict[str, Any]:
        return super().variants() | {"norm_topk_prob=false": not self.norm_topk_prob}
