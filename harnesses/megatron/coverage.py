"""What the invariant kernels cover of a Megatron model, and whether one has them."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.models.common.embeddings import MultimodalRotaryEmbedding, YarnRotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.utils import unwrap_model
from torch.distributed.tensor import DTensor

from certify.core.spec import LatentAttention, ModelSpec
from harnesses.common import forwards
from harnesses.common.forwards import is_patched, is_replaced, origin
from harnesses.megatron import delta, latent
from harnesses.megatron.compat.delta import GatedDeltaNet
from harnesses.megatron.compat.layers import is_plain_norm, misgrouped, window
from harnesses.megatron.compat.settings import setting
from harnesses.megatron.shape import arithmetic_settings

# Settings of a `TransformerConfig` that change a result or a gradient, and the value that we cover
# unless the architecture has another.
COVERED = {
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "attention_cp_layout": "zigzag",
    "attention_dropout": 0,
    "attn_logit_softcapping": None,
    "defer_embedding_wgrad_compute": False,
    "delay_wgrad_compute": False,
    "dynamic_context_parallel": False,
    "enable_mhc_connections": False,
    "experimental_attention_variant": None,
    "expert_gtp_weight_remat_size": 1,
    "fp32_residual_connection": False,
    "fp4": None,
    "fp8": None,
    "glu_linear_offset": 0,
    "gtp_weight_remat_size": 1,
    "hidden_dropout": 0,
    "hybrid_context_parallel": False,
    "inference_fuse_tp_communication": False,
    "linear_cp_layout": "zigzag",
    "moe_apply_probs_on_input": False,
    "moe_expert_capacity_factor": None,
    "moe_expert_rank_capacity_factor": None,
    "moe_input_jitter_eps": None,
    "moe_megakernel_backend": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_num_hash_layers": 0,
    "moe_router_enable_expert_bias": False,
    "moe_router_force_biased": None,
    "moe_router_force_load_balancing": False,
    "moe_router_group_topk": None,
    "moe_router_num_groups": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_shared_expert_glu_interleave_size": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shortcut_connection": False,
    "moe_single_grouped_bias": False,
    "moe_single_grouped_weight": False,
    "moe_use_norm_before_up_proj": False,
    "moe_virtual_expert_load_balance": False,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "no_rope_freq": None,
    "normalization": "RMSNorm",
    "overlap_dispatch_backward_with_experts_wgrad": False,
    "overlap_moe_expert_parallel_comm": False,
    "qk_clip": False,
    "qk_l2_norm": False,
    "quant_recipe": None,
    "rotary_interleaved": False,
    "use_kitchen": False,
    "wide_residual": None,
}
# By a setting and its value, the other values that do the same.
ALIKE: dict[tuple[str, Any], tuple[Any, ...]] = {
    ("mtp_num_layers", None): (0,),
    ("moe_router_num_groups", None): (0, 1),
    ("moe_router_group_topk", None): (0, 1),
    ("activation_func", fused_bias_geglu.quick_gelu): (activations.quick_gelu,),
}
REROUTING = "sinkhorn", "quantile_balancing"  # These balance the load by choosing other experts.
# The classes that a model's modules may come from, by the start of their full names.
KNOWN = (
    "megatron.core.",
    "transformer_engine.",
    "mamba_ssm.",
    origin(torch.nn.Conv1d),
    *(origin(getattr(torch.nn, it)) for it in ("Module", "RMSNorm", "Dropout", "Identity", "SiLU")),
)
Place = tuple[str, Any]  # The name of one of our forward passes, and a module that takes it.


def uncovered(model: Any, spec: ModelSpec) -> Iterator[str]:
    """What an unwrapped model has or does that the kernels would leave out."""
    yield from _unknown_modules(model)
    if spec.single_blocks != isinstance(model, HybridModel):
        yield (
            f"The model is a {type(model).__name__}, but the architecture has other layers. "
            "Pass the Transformers config of this model."
        )
    for name, value in (COVERED | arithmetic_settings(spec)).items():
        found = setting(model.config, name, value)
        if found != value and found not in ALIKE.get((name, value), ()):
            yield f"The invariant stack does not cover {name}={found}. Use {value}."
    if (balancing := model.config.moe_router_load_balancing_type) in REROUTING:
        yield (
            f"The invariant stack does not cover moe_router_load_balancing_type={balancing}. "
            "Use none, or an auxiliary loss."
        )
    yield from _other_blocks(model, spec)
    yield from _other_positions(model, spec)
    yield from _other_windows(model, spec)
    mixtures = (module for kind, module in places(model) if kind == "mixture")
    if any(hasattr(it, "main_grad") for layer in mixtures for it in misgrouped(layer.experts)):
        yield (
            "DistributedDataParallel would not add up the gradients of the experts' copies on "
            "other TP ranks. Call make_invariant before wrapping the model."
        )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            yield (
                f"{name} is a DTensor, which the invariant stack does not cover in Megatron. "
                "Use DistributedDataParallel."
            )


def _other_blocks(model: Any, spec: ModelSpec) -> Iterator[str]:
    """The kernels take these blocks' arithmetic from the architecture."""
    latents = spec.blocks(LatentAttention)
    described = {
        "attention": not latents,
        "latent_attention": latents,
        "delta": spec.delta,
        "mlp": model.config.activation_func_clamp_value is None,
    }
    for kind, module in places(model):
        if not described.get(kind, True):
            yield (
                f"{_path(model, module)} is a {type(module).__name__}, but the architecture has no "
                "such block. Pass the Transformers config of this model."
            )
        elif kind == "latent_attention":
            yield from latent.uncovered(latents[0], module)


def _other_positions(model: Any, spec: ModelSpec) -> Iterator[str]:
    """The kernels take RoPE from the architecture, so the model must have had the same."""
    tables = [it.rotary_pos_emb for it in model.modules() if hasattr(it, "rotary_pos_emb")]
    if any(isinstance(it, MultimodalRotaryEmbedding) for it in tables):
        yield "The invariant stack does not cover position_embedding_type=mrope. On text, use rope."
    found: dict[str, Any] = {"RoPE": bool(tables)}
    wanted: dict[str, Any] = {"RoPE": spec.rope is not None}
    if found["RoPE"] and spec.rope:
        found |= {"rotary_base": model.rotary_base, "rotary_percent": model.rotary_percent}
        wanted |= {"rotary_base": spec.rope.theta, "rotary_percent": spec.rope.fraction}
        if isinstance(tables[0], YarnRotaryEmbedding):
            found["YaRN's scaling_factor"] = tables[0].scaling_factor
            wanted["YaRN's scaling_factor"] = spec.rope.scaling.get("factor", 1)
    for name, value in wanted.items():
        if found[name] != value:
            yield (
                f"The model has {name}={found[name]}, but its architecture has {value}. "
                "Pass the Transformers config of this model."
            )


def _other_windows(model: Any, spec: ModelSpec) -> Iterator[str]:
    size = model.config.window_size
    windows = {layer + 1: spec.window(layer) for layer in range(len(spec.layers))}
    for module in model.modules():
        if isinstance(module, SelfAttention):
            wanted = windows.get(module.layer_number)
            if window(module) != wanted or (size and size[1] > 0):
                yield (
                    f"The model has window_size={size}, but its architecture has "
                    f"{wanted and (wanted - 1, 0)} in layer {module.layer_number - 1}. Set that, "
                    "with window_attn_skip_freq for the layers that have none."
                )
                return


def _unknown_modules(model: Any) -> Iterator[str]:
    if not isinstance(model, GPTModel | HybridModel):
        yield forwards.unknown("", model)
        return
    for path, module in model.named_modules():
        if module is not model and not origin(type(module)).startswith(KNOWN):
            yield forwards.unknown(path, module)
            return  # `places` could not walk what is left.
    for kind, module in places(model):
        if kind == "unknown":
            yield forwards.unknown(_path(model, module), module)
        elif is_patched(module):
            yield forwards.patched_over(_path(model, module))


def places(model: Any) -> Iterator[Place]:
    """Every module whose forward pass the kernels replace, and any that is "unknown" there."""
    for layer in model.decoder.layers:
        if isinstance(layer, MambaLayer):
            yield from _mamba(layer)
        elif isinstance(layer, TransformerLayer):  # In a hybrid, it has only one of the two.
            yield from _attention(layer)
            yield from _feed_forward(layer)
        else:
            yield "unknown", layer
    for name in "final_norm", "final_layernorm":
        yield from _norms(model.config, getattr(model.decoder, name, None))
    if model.post_process:
        yield "output_layer", model.output_layer


def _mamba(layer: Any) -> Iterator[Place]:
    mixer = layer.mixer
    if not isinstance(mixer, MambaMixer) or not mixer.rmsnorm or mixer.norm_before_gate:
        yield "unknown", mixer
        return
    yield from _norms(layer.config, layer.norm)
    yield from [("mamba", mixer), ("column_linear", mixer.in_proj), ("row_linear", mixer.out_proj)]


def _attention(layer: Any) -> Iterator[Place]:
    attention = layer.self_attention
    yield from _norms(layer.config, layer.input_layernorm)
    if isinstance(attention, SelfAttention):
        yield from _norms(layer.config, attention.q_layernorm, attention.k_layernorm)
        yield "attention", attention
        yield from [("column_linear", attention.linear_qkv), ("row_linear", attention.linear_proj)]
    elif isinstance(attention, MLASelfAttention):
        yield from latent.places(attention)
    elif isinstance(attention, GatedDeltaNet):
        yield from delta.places(attention)
    elif not isinstance(attention, IdentityOp):
        yield "unknown", attention
    if not isinstance(layer.cross_attention, IdentityOp):
        yield "unknown", layer.cross_attention


def _feed_forward(layer: Any) -> Iterator[Place]:
    mlp = layer.mlp
    yield from _norms(layer.config, layer.pre_mlp_layernorm)
    if layer.is_moe_layer:
        yield from [("mixture", mlp), ("router", mlp.router)]
        if mlp.config.moe_latent_size:
            yield from (("whole_linear", it) for it in (mlp.fc1_latent_proj, mlp.fc2_latent_proj))
        mlp = mlp.shared_experts
    if isinstance(mlp, MLP):
        yield from [("mlp", mlp), ("column_linear", mlp.linear_fc1), ("row_linear", mlp.linear_fc2)]
    elif not isinstance(mlp, IdentityOp | None):
        yield "unknown", mlp


def _norms(config: Any, *norms: Any) -> Iterator[Place]:
    """Where Transformer Engine fuses a norm into a linear, an identity is in the norm's place."""
    for norm in norms:
        if not isinstance(norm, IdentityOp | None):
            yield "rms_norm" if is_plain_norm(norm, config) else "unknown", norm


def _path(model: Any, module: Any) -> str:
    return next(path for path, it in model.named_modules() if it is module)


def gaps(model: Any) -> Iterator[str]:
    """Where a model never had the kernels, or something has since taken their place."""
    model = unwrap_model(model)
    if found := list(_unknown_modules(model)):
        yield from found
        return
    for kind, module in places(model):
        for part in [module, module.core_attention] if kind == "attention" else [module]:
            if not is_replaced(part):
                yield forwards.lacking(_path(model, part))
