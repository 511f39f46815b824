"""Find the Megatron module that a weight belongs to, whatever its engine calls it."""

import re
from collections import defaultdict
from typing import Any

ROUTER = "mlp.router"
_LAYER = re.compile(r"\blayers\.(\d+)(?:\.|$)")
_MATRIX = re.compile(r"(weight\d*|w13_weight|w2_weight|\w+_proj)$")
# Megatron's name, and the parts of a parameter's name that stand for it. The first match wins.
_MODULES = {
    "self_attention.linear_qkv": {"linear_qkv", "qkv_proj", "q_proj", "k_proj", "v_proj"},
    "self_attention.linear_proj": {"linear_proj", "o_proj"},
    "mixer.in_proj": {"in_proj"},
    "mixer.out_proj": {"out_proj"},
    "mlp.fc1_latent_proj": {"fc1_latent_proj"},
    "mlp.fc2_latent_proj": {"fc2_latent_proj"},
    "mlp.experts.linear_fc1": {"input_linear", "w13_weight", "w1", "w3"},
    "mlp.experts.linear_fc2": {"output_linear", "w2_weight", "w2"},
    "mlp.{owner}linear_fc1": {"linear_fc1", "gate_up_proj", "gate_proj", "up_proj"},
    "mlp.{owner}linear_fc2": {"linear_fc2", "down_proj"},
    ROUTER: {"router", "gate"},
}


def module_path(name: str) -> str | None:
    """For the name of a layer's matrix, in a checkpoint or in an engine. Otherwise None."""
    layer, parts = _LAYER.search(name), name.split(".")
    if layer is None or not _MATRIX.match(parts[-1]):
        return None
    owner = next((f"{it}." for it in ("shared_experts", "experts") if it in parts), "")
    for module, names in _MODULES.items():
        if names.intersection(parts):
            return f"decoder.layers.{layer[1]}.{module.format(owner=owner)}"
    return None


def module_weights(network: Any) -> dict[str, list[Any]]:
    """The parameters that this rank holds of each module."""
    found = defaultdict(list)
    for path, layer in network.named_modules():
        if (place := _LAYER.search(path)) and place.end() == len(path):
            # Megatron's paths count from each pipeline stage's first layer.
            index = getattr(layer, "layer_number", int(place[1]) + 1) - 1
            for name, parameter in layer.named_parameters():
                if module := module_path(f"layers.{index}.{name}"):
                    found[module].append(parameter)
    return dict(found)
