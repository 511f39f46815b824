"""A config.json as the checks read it, without Transformers to fill in its defaults."""

from types import SimpleNamespace
from typing import Any

from certify.protocol import Model
from harnesses.models import hybrid
from harnesses.models.architecture import with_floats

# Transformers' defaults for the variants that the checks read. Sizes have none here.
DEFAULTS = {"attention_dropout": 0.0, "hidden_act": "silu"}
HYBRID_DEFAULTS = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "mamba_hidden_act": "silu",
    "mlp_bias": False,
    "mlp_hidden_act": "relu2",
    "moe_latent_size": None,
    "n_group": 1,
    "n_shared_experts": 1,
    "residual_in_fp32": False,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "use_bias": False,
    "use_conv_bias": True,
}
LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), hybrid.MAMBA),
    **dict.fromkeys(("attention", "full_attention"), hybrid.ATTENTION),
    "mlp": hybrid.MLP,
    "moe": hybrid.MOE,
}


def outline(model: Model) -> Any:
    """It stands in for `read_architecture`."""
    config = with_floats(model.config)
    if config["model_type"] != hybrid.MODEL_TYPE:
        return SimpleNamespace(**DEFAULTS | config | _attention(config))
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        pattern = "".join(LETTERS[kind] for kind in listed)
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    architecture = SimpleNamespace(**HYBRID_DEFAULTS | config)
    hybrid.check_layers(model.name, architecture)
    return architecture


def _attention(config: dict[str, Any]) -> dict[str, Any]:
    """Older files say the same under other keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    older = {"rope_type": rope.get("type", "default")}
    if config.get("partial_rotary_factor") is not None:
        older["partial_rotary_factor"] = config["partial_rotary_factor"]
    found = {"rope_parameters": older | rope}
    if heads := config.get("num_key_value_heads") or config.get("num_attention_heads"):
        found["num_key_value_heads"] = heads
    if "num_local_experts" in config:
        found["num_experts"] = config["num_local_experts"]
    return found
