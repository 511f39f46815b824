"""The settings of Megatron that follow from a Hugging Face config, the layout and the precision."""

from typing import Any

import torch

from certify.protocol import Setup
from harnesses.common import platform
from harnesses.megatron.hybrid import shape_settings
from harnesses.models.architecture import head_size
from harnesses.models.hybrid import is_hybrid


def fixed_settings(setup: Setup, architecture: Any, device: torch.device) -> dict[str, Any]:
    layout, precision = setup.side.layout, setup.config.precision
    dtype = platform.DTYPES[precision.dtype]
    settings = {
        "num_layers": architecture.num_hidden_layers,
        "hidden_size": architecture.hidden_size,
        "ffn_hidden_size": architecture.intermediate_size,
        "num_attention_heads": architecture.num_attention_heads,
        "num_query_groups": architecture.num_key_value_heads,
        "kv_channels": head_size(architecture),
        "normalization": "RMSNorm",
        "qk_layernorm": architecture.model_type.startswith("qwen3"),
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": architecture.model_type == "qwen2",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "variable_seq_lengths": layout.pp > 1,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "sequence_parallel": layout.sequence_parallel,
    }
    if is_hybrid(architecture):
        return settings | shape_settings(architecture, precision.router)
    settings["layernorm_epsilon"] = architecture.rms_norm_eps
    if architecture.model_type != "qwen3_moe":
        return settings | {"moe_token_dispatcher_type": "alltoall"}
    sparse = [
        layer not in architecture.mlp_only_layers
        and (layer + 1) % architecture.decoder_sparse_step == 0
        for layer in range(architecture.num_hidden_layers)
    ]
    return settings | {
        "num_moe_experts": architecture.num_experts,
        "moe_router_topk": architecture.num_experts_per_tok,
        "moe_ffn_hidden_size": architecture.moe_intermediate_size,
        "moe_layer_freq": [int(it) for it in sparse],
        "moe_router_pre_softmax": not architecture.norm_topk_prob,
        "moe_router_dtype": precision.router,
    }
