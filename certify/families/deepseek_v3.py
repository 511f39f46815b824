"""DeepSeek-V3 and Moonlight: latent attention, and the experts that GLM-4.5 has."""

import math
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt

from certify.core.spec import Attention, LatentAttention
from certify.families.base import TINY, Size
from certify.families.glm4_moe import Glm4Moe

LATENT_EPSILON = 1e-6  # Transformers and the checkpoints' own code ignore rms_norm_eps here.
YARN = {
    "rope_type": "yarn",
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 10_000.0,
}


class DeepseekV3(Glm4Moe):
    num_hidden_layers: Size = Field(61, le=10_000)
    hidden_size: Size = 7168
    intermediate_size: Size = 18_432
    num_attention_heads: Size = 128
    num_key_value_heads: Size | None = 128
    vocab_size: Size = 129_280
    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-6
    partial_rotary_factor: float | None = None

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    first_k_dense_replace: NonNegativeInt = 3
    n_routed_experts: Size = Field(
        256, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    moe_intermediate_size: Size = 2048
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: float = 2.5
    # Only some engines read these.
    moe_layer_freq: int = 1
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"

    presets = {
        "tiny-mla": {
            **DEEPSEEK,
            **TINY,
            "num_key_value_heads": 8,
            "head_dim": 16,
            "q_lora_rank": 96,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 40,
            "rope_scaling": YARN | {"factor": 8.0, "original_max_position_embeddings": 1024},
            "first_k_dense_replace": 1,
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
        },
        "deepseek-v3": {
            **DEEPSEEK,
            "num_hidden_layers": 61,
            "hidden_size": 7168,
            "intermediate_size": 18_432,
            "num_attention_heads": 128,
            "num_key_value_heads": 128,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "vocab_size": 129_280,
            "first_k_dense_replace": 3,
            "n_routed_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
            "max_position_embeddings": 163_840,
            "rope_scaling": YARN | {"factor": 40.0, "original_max_position_embeddings": 4096},
        },
    }

    def attention(self, **variants: Any) -> Attention:
        heads, size = self.num_attention_heads, self.qk_nope_head_dim + self.qk_rope_head_dim
        rope = replace(self.rope(self.rope_settings()), interleaved=bool(self.rope_interleave))
        return LatentAttention(
            *(heads, heads, size, rope),
            scale=size**-0.5 * self._yarn_scale() * self._yarn_scale(),
            latent=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            norm_epsilon=LATENT_EPSILON,
        )

    def variants(self) -> dict[str, Any]:
        heads = self.num_key_value_heads
        return super().variants() | {
            "partial RoPE": self.rope(self.rope_settings()).fraction != 1,
            "attention_bias": self.attention_bias,
            f"num_key_value_heads={heads}": heads not in (None, self.num_attention_heads),
            f"moe_layer_freq={self.moe_layer_freq}": self.moe_layer_freq != 1,
            f"scoring_func={self.scoring_func!r}": self.scoring_func != "sigmoid",
            f"topk_method={self.topk_method!r}": self.topk_method != "noaux_tc",
        }

    def _yarn_scale(self) -> float:
        """Of queries and of keys, in all of their values."""
        settings = self.rope_settings()
        factor, strength = settings.get("factor") or 1, settings.get("mscale_all_dim") or 0
        stretched = self.rope(settings).kind != "default" and factor > 1
        return 0.1 * strength * math.log(factor) + 1.0 if stretched else 1.0
