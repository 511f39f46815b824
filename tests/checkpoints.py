"""Tiny random checkpoints as `save_pretrained` writes them, of known and unknown families."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = {"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 1024, "initializer_range": 0.1}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 1)
HEADS = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 96}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "gpt2": {},
    "bloom": {},
    "gemma2": HEADS | WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": HEADS | WINDOWS,
    "gpt_oss": HEADS | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
CONFIGS["qwen3_next"] = CONFIGS["qwen3_5_moe_text"]
CONFIGS["olmoe"] = {"intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
WITH_MROPE = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96} | MROPE
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
# Each one's text model, and its vision model's sizes.
MULTIMODAL = {
    "gemma3": (CONFIGS["gemma3_text"], VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "qwen3_5_moe": (CONFIGS["qwen3_5_moe_text"], QWEN_VISION),
    "qwen2_5_vl": (WITH_MROPE, QWEN_VISION),
    "qwen3_vl": (WITH_MROPE, QWEN_VISION),
}


def save(kind, folder):
    torch.manual_seed(0)
    if kind in MULTIMODAL:
        text, vision = MULTIMODAL[kind]
        config = AutoConfig.for_model(kind, text_config=SIZES | text, vision_config=vision)
        network = AutoModelForImageTextToText.from_config(config)
    else:
        network = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **SIZES | CONFIGS[kind])
        )
    network.bfloat16().save_pretrained(folder)
    return network
