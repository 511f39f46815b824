"""GPT-OSS: attention sinks, a window in every other layer, and biased experts with a clamp."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, PositiveFloat

from certify.core.spec import Attention, Block, ModelSpec, MoE, Names
from certify.families.base import TINY, Size, Transformer, layer_type

NAMES = Names(router="router", transposed_experts=True)
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_experts_per_tok": 4,
    "rope_theta": 150_000.0,
}


class GptOss(Transformer):
    num_hidden_layers: Size = Field(36, le=10_000)
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    vocab_size: Size = 201_088
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 150_000.0
    attention_bias: bool = True
    sliding_window: int | None = 128
    layer_types: list[str] | None = None

    num_local_experts: Size = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Size = 4
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: float = 1.702

    presets = {
        "tiny-gpt-oss": {
            **OSS,
            **TINY,
            "intermediate_size": 128,
            "num_local_experts": 16,
            "sliding_window": 40,
            "rope_scaling": YARN | {"original_max_position_embeddings": 256},
        },
        "gpt-oss-20b": {
            **OSS,
            "num_hidden_layers": 24,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "vocab_size": 201_088,
            "max_position_embeddings": 131_072,
            "sliding_window": 128,
            "num_local_experts": 32,
            "rope_scaling": YARN,
        },
    }

    def attention(self, **variants: Any) -> Attention:
        bias = self.attention_bias
        return super().attention(qkv_bias=bias, output_bias=bias, sinks=True)

    def rope_settings(self) -> dict[str, Any]:
        return super().rope_settings() | ({} if self.rope_scaling or self.rope_parameters else YARN)

    def window(self, layer: int) -> int | None:
        slides = layer_type(self.layer_types, layer, "sliding_attention", 2) == "sliding_attention"
        return self.sliding_window if slides else None

    def feed_forward(self, layer: int) -> Block:
        """It takes its softmax over the chosen experts, which is the same as normalising."""
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return MoE(*sizes, "clamped_swiglu", normalize=True, bias=True, limit=self.swiglu_limit)

    def spec(self) -> ModelSpec:
        return replace(super().spec(), names=NAMES)

    def variants(self) -> dict[str, Any]:
        return super().variants() | {
            f"swiglu_alpha={self.swiglu_alpha}": self.swiglu_alpha != 1.702
        }
