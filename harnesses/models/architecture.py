"""Read a model's config.json the way Transformers does, and refuse what we do not cover.

`certify check` imports this module, so torch and Transformers are imported where they are used.
"""

import json
from typing import TYPE_CHECKING, Any

from certify.protocol import Model, UsageError
from harnesses.models import hybrid

if TYPE_CHECKING:
    import torch

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe", hybrid.MODEL_TYPE)
# The other kinds change their frequencies with the longest sequence in the batch.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")


def check_family(model: Model) -> None:
    kind = model.config.get("model_type")
    if kind not in MODEL_TYPES:
        raise UsageError(
            f"{model.name} has model_type {kind!r}, which is not supported. "
            f"Use one of {', '.join(MODEL_TYPES)}."
        )


def read_architecture(model: Model) -> Any:
    """Return the Transformers config, with its defaults filled in."""
    from transformers import AutoConfig

    check_family(model)
    try:
        config = AutoConfig.for_model(**with_floats(model.config))
    except Exception as error:  # Its validators raise errors with no common base.
        raise UsageError(f"The config.json of {model.name} is not valid: {error}") from None
    if hybrid.is_hybrid(config):
        hybrid.check_layers(model.name, config)
    return config


def with_floats(config: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(config), object_hook=_floats)


def _floats(entry: dict[str, Any]) -> Any:
    """Transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def check_invariant(config: Any) -> None:
    """Raise `UsageError` if the model needs arithmetic that the invariant kernels lack."""
    gaps = hybrid.gaps(config) if hybrid.is_hybrid(config) else _gaps(config)
    if missing := [gap for gap, present in gaps.items() if present]:
        raise UsageError(
            f"The model uses {' and '.join(missing)}, which the invariant stack does not cover. "
            "Use another model or stack."
        )


def _gaps(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    return {
        f"model_type {config.model_type!r}": config.model_type not in MODEL_TYPES,
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        "sliding-window attention": getattr(config, "use_sliding_window", False),
        "attention dropout": config.attention_dropout,
        f"RoPE of type {rope['rope_type']!r}": rope["rope_type"] not in STATIC_ROPE,
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
    }


def expert_count(config: Any) -> int:
    """The routed experts of a layer that has any. A hybrid's config counts some in any case."""
    if hybrid.is_hybrid(config):
        return config.n_routed_experts if hybrid.MOE in config.hybrid_override_pattern else 0
    return getattr(config, "num_experts", 0) or getattr(config, "num_local_experts", 0)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_table(config: Any, device: "torch.device") -> "torch.Tensor":
    """The table for `kernels.rope`, over the model's whole context. Every engine uses this one."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    from harnesses.kernels import rope_table

    rope, size = config.rope_parameters, head_size(config)
    if rope["rope_type"] == "default":
        # In double precision, since PyTorch's float32 `pow` differs between processors.
        powers = [rope["rope_theta"] ** (-index / size) for index in range(0, size, 2)]
        frequencies, scale = torch.tensor(powers, dtype=torch.float32, device="cpu"), 1.0
    else:
        with torch.device("cpu"):
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return rope_table(frequencies, config.max_position_embeddings, scale).to(device)
