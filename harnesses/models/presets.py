"""Models that need no download, each as the contents of a Hugging Face config.json."""

from typing import Any

__all__ = ["PRESETS"]

_DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "attention_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": False,
}
_MOE = _DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
# No weight is square and heads × head_dim is not the hidden size, so a mixed-up axis shows.
_TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "intermediate_size": 448,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "vocab_size": 1000,
    "max_position_embeddings": 8192,
}
_FULL = {
    "num_attention_heads": 32,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny-dense": {**_DENSE, **_TINY},
    "tiny-moe": {
        **_MOE,
        **_TINY,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
    },
    "qwen3-8b": {
        **_DENSE,
        **_FULL,
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_MOE,
        **_FULL,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
