"""The settings of Megatron that follow from the model, the layout and the precision."""

from typing import Any

import torch
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from certify.core.spec import LatentAttention, ModelSpec
from certify.protocol import Setup
from harnesses.common import platform
from harnesses.megatron import delta, latent


def arithmetic_settings(spec: ModelSpec) -> dict[str, Any]:
    """Those that say what a block computes."""
    activation = torch.nn.functional.silu if spec.gated else squared_relu
    attention, moe = spec.attention, spec.moe
    settings = {
        "gated_linear_unit": spec.gated,
        "activation_func": activation,
        "layernorm_zero_centered_gamma": spec.norm_offset,
        "attention_output_gate": attention.gate,
        "softmax_type": "learnable" if attention.sinks else "vanilla",
        "add_bias_linear": bool(moe and moe.bias),
        "moe_latent_size": moe and moe.latent,
    }
    if isinstance(attention, LatentAttention):
        settings |= latent.settings(attention)
    elif attention.scale is not None:
        settings["softmax_scale"] = attention.scale
    if spec.delta:
        settings |= delta.settings(spec.delta)
    if moe and moe.activation == "clamped_swiglu":
        settings |= {
            "activation_func": quick_gelu,
            "activation_func_clamp_value": moe.limit,
            "glu_linear_offset": 1.0,
        }
    if moe and moe.router == "sigmoid":
        settings |= {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,
            "moe_router_topk_scaling_factor": moe.scale,
        }
    if moe and moe.grouping:
        settings |= {"moe_router_num_groups": moe.groups, "moe_router_group_topk": moe.top_groups}
    if moe and moe.shared:
        settings |= {
            "moe_shared_expert_intermediate_size": moe.shared.width,
            "moe_shared_expert_gate": moe.shared_gate,
            "moe_shared_expert_overlap": False,
        }
    return settings


def fixed_settings(setup: Setup, device: torch.device) -> dict[str, Any]:
    layout, precision, spec = setup.side.layout, setup.config.precision, setup.model.spec
    dtype, attention, mlp = platform.DTYPES[precision.dtype], spec.attention, spec.mlp or spec.moe
    settings = {
        "num_layers": len(spec.layers),
        "hidden_size": spec.hidden_size,
        "ffn_hidden_size": mlp.width if mlp else None,
        "num_attention_heads": attention.heads,
        "num_query_groups": attention.kv_heads,
        "kv_channels": attention.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": spec.norm_epsilon,
        "qk_layernorm": attention.qk_norm,
        "add_qkv_bias": attention.qkv_bias,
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
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "sequence_parallel": layout.sequence_parallel,
    } | arithmetic_settings(spec)
    if isinstance(attention, LatentAttention):
        settings |= latent.rope_settings(attention)
    if spec.delta:
        settings["linear_attention_freq"] = [int(spec.delta in layer) for layer in spec.layers]
    if spec.windows:
        (window,) = spec.windows
        slides = [int(bool(spec.window(layer))) for layer in range(len(spec.layers))]
        settings |= {"window_size": (window - 1, 0), "window_attn_skip_freq": slides}
    if mamba := spec.mamba:
        settings |= {
            "is_hybrid_model": True,
            "mamba_num_heads": mamba.heads,
            "mamba_head_dim": mamba.head_size,
            "mamba_num_groups": mamba.groups,
            "mamba_state_dim": mamba.state_size,
        }
    if not (moe := spec.moe):
        return settings | {"moe_token_dispatcher_type": "alltoall"}
    if not spec.single_blocks:
        settings["moe_layer_freq"] = [int(moe in layer) for layer in spec.layers]
    return settings | {
        "num_moe_experts": moe.experts,
        "moe_router_topk": moe.top_k,
        "moe_ffn_hidden_size": moe.width,
        "moe_router_pre_softmax": not moe.normalize,
        "moe_router_dtype": precision.router,
    }
