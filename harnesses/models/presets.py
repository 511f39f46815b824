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
_HYBRID = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "mamba_hidden_act": "silu",
    "mamba_ssm_cache_dtype": "float32",
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
    "topk_group": 1,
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
    "tiny-hybrid": {
        **_HYBRID,
        **_TINY,
        "num_hidden_layers": 8,
        "hybrid_override_pattern": "M*E-M*EM",  # Each half can be a pipeline stage.
        "chunk_size": 64,
        "mamba_num_heads": 8,
        "mamba_head_dim": 20,
        "n_groups": 4,
        "ssm_state_size": 24,
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 256,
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
    "nemotron-3-nano": {
        **_HYBRID,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "intermediate_size": 1856,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 131_072,
        "max_position_embeddings": 262_144,
        "chunk_size": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}
