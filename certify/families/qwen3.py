"""Qwen3, which normalises each query and key head."""

from typing import Any

from certify.core.spec import Attention
from certify.families.base import TINY, Size
from certify.families.qwen2 import Qwen2

DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "attention_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": False,
}
FULL = {
    "num_attention_heads": 32,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}


class Qwen3(Qwen2):
    head_dim: Size | None = 128
    attention_bias: bool = False

    presets = {
        "tiny-dense": DENSE | TINY,
        "qwen3-8b": {
            **DENSE,
            **FULL,
            "num_hidden_layers": 36,
            "hidden_size": 4096,
            "intermediate_size": 12_288,
            "num_key_value_heads": 8,
        },
    }

    def attention(self, **variants: Any) -> Attention:
        bias = self.attention_bias
        return super().attention(qk_norm=True, qkv_bias=bias, output_bias=bias)
