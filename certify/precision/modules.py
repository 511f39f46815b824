"""The linear modules of a model, under the paths that Megatron's Transformer Engine spec has."""

from typing import Any

from certify.core.errors import UsageError
from certify.protocol import Model

ATTENTION = ("self_attention.linear_qkv", "self_attention.linear_proj")
MAMBA = ("mixer.in_proj", "mixer.out_proj")
MLP = ("mlp.linear_fc1", "mlp.linear_fc2")
EXPERTS = ("mlp.experts.linear_fc1", "mlp.experts.linear_fc2")
SHARED_EXPERTS = ("mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2")
LATENT = ("mlp.fc1_latent_proj", "mlp.fc2_latent_proj")


def linear_modules(model: Model) -> list[list[str]]:
    """Each layer's paths. Routers, embeddings and the output layer take no recipe."""
    config = model.config
    try:
        hybrid = config["model_type"] == "nemotron_h"
        layers = _hybrid_layers(config) if hybrid else _transformer_layers(config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise UsageError(
            f"The config.json of {model.name} does not say which layers there are ({error!r}), so "
            "precision.recipe cannot be applied. Use a complete one."
        ) from None
    return [[f"decoder.layers.{n}.{name}" for name in names] for n, names in enumerate(layers)]


def _transformer_layers(config: dict[str, Any]) -> list[tuple[str, ...]]:
    experts = config.get("num_experts") or config.get("num_local_experts")
    dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
    return [
        ATTENTION + (EXPERTS if experts and n not in dense and (n + 1) % step == 0 else MLP)
        for n in range(config["num_hidden_layers"])
    ]


def _hybrid_layers(config: dict[str, Any]) -> list[tuple[str, ...]]:
    moe = EXPERTS + SHARED_EXPERTS + (LATENT if config.get("moe_latent_size") else ())
    kinds = {
        **dict.fromkeys(("M", "mamba", "linear_attention"), MAMBA),
        **dict.fromkeys(("*", "attention", "full_attention"), ATTENTION),
        **dict.fromkeys(("-", "mlp"), MLP),
        **dict.fromkeys(("E", "moe"), moe),
    }
    listed = config.get("layer_types") or config.get("layers_block_type")
    return [kinds[kind] for kind in listed or config["hybrid_override_pattern"]]
