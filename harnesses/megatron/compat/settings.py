"""The settings of a `TransformerConfig` that only some releases have."""

from typing import Any

from harnesses.megatron.compat import require

# A release without one of these has no such feature.
OPTIONAL = {
    "activation_func_tanh_clamp_scale",
    "attention_cp_layout",
    "attn_logit_softcapping",
    "dynamic_context_parallel",
    "enable_mhc_connections",
    "expert_gtp_weight_remat_size",
    "gtp_weight_remat_size",
    "hybrid_context_parallel",  # The older name of `dynamic_context_parallel`.
    "linear_cp_layout",
    "moe_megakernel_backend",
    "moe_num_hash_layers",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
    "moe_use_norm_before_up_proj",
    "moe_virtual_expert_load_balance",
    "wide_residual",
}


def setting(config: Any, name: str, without_the_feature: Any) -> Any:
    if name not in OPTIONAL:
        require(config, name)
    return getattr(config, name, without_the_feature)
