"""Small models of the families with unusual blocks, as Transformers saves them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from certify.families import presets
from harnesses import kernels

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 128, "initializer_range": 0.1}
TWO = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "latent-experts": (
        "tiny-latent-experts",
        {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3},
    ),
    "gpt-oss": ("tiny-gpt-oss", {"sliding_window": 6, "swiglu_limit": 1.0}),
    "deepseek": ("tiny-mla", {}),
    "moonlight": ("tiny-mla", {"q_lora_rank": None, "rope_scaling": None, "rms_norm_eps": 1e-5}),
    "qwen3.5": ("tiny-deltanet-dense", TWO),
    "qwen3.5-moe": ("tiny-deltanet", TWO),
}


def build(family):
    """With no bias, norm or sink at the value that would hide it."""
    torch.manual_seed(0)
    preset, changes = FAMILIES[family]
    config = AutoConfig.for_model(**presets()[preset] | SMALL | changes)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias") or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    for experts in (it for it in model.modules() if hasattr(it, "limit")):
        experts.limit = config.swiglu_limit  # Older releases have 7 built in.
    return model


def larger(operator):
    return lambda *args, **kwargs: getattr(kernels, operator)(*args, **kwargs) * 1.01


larger_attention, larger_combine = larger("attention"), larger("combine")
larger_clamped_swiglu, larger_delta_rule = larger("clamped_swiglu"), larger("delta_rule")
larger_grouped_linear, larger_sigmoid_gate = larger("grouped_linear"), larger("sigmoid_gate")
