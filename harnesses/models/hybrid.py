"""Nemotron-H hybrids, whose layers each have one norm and one mixer of a kind."""

import math
from typing import Any

from certify.protocol import UsageError

MODEL_TYPE = "nemotron_h"
MAMBA, ATTENTION, MLP, MOE = "M*-E"  # The letters of `hybrid_override_pattern`.
CACHED = ATTENTION, MAMBA


def is_hybrid(config: Any) -> bool:
    return config.model_type == MODEL_TYPE


def gaps(config: Any) -> dict[str, Any]:
    """What the invariant kernels lack, and whether this model needs it."""
    pattern, limit = config.hybrid_override_pattern, getattr(config, "time_step_limit", None)
    found = {
        f"the activation {config.mlp_hidden_act!r}": config.mlp_hidden_act != "relu2",
        f"the activation {config.mamba_hidden_act!r} in Mamba": config.mamba_hidden_act != "silu",
        "sliding-window attention": config.sliding_window,
        "dropout": config.attention_dropout or config.hidden_dropout,
        "a float32 residual": config.residual_in_fp32,
        "a time_step_limit": limit and tuple(limit) != (0, math.inf),
        "biased projections": config.use_bias or config.mlp_bias or config.attention_bias,
        "a convolution without a bias": not config.use_conv_bias,
        "tied embeddings": config.tie_word_embeddings,
    }
    if MOE in pattern:
        found |= {
            "latent experts": config.moe_latent_size,
            "routing by groups of experts": config.n_group != 1,
            f"{config.n_shared_experts} shared experts": config.n_shared_experts != 1,
        }
    return found


def check_layers(name: str, config: Any) -> None:
    """The engines count a sequence's tokens in an attention layer's cache."""
    pattern = config.hybrid_override_pattern
    if not set(CACHED) <= set(pattern):
        raise UsageError(
            f"{name} has the layers {pattern}, but a hybrid needs both Mamba ({MAMBA}) and "
            f"attention ({ATTENTION}). Raise model.layers."
        )


def check_tensor_parallel(key: str, ranks: int, config: Any) -> None:
    """A rank takes whole groups of Mamba heads, and its share of the shared expert."""
    sizes = {"groups of Mamba heads": config.n_groups}
    if MOE in config.hybrid_override_pattern:
        sizes["channels in the shared expert"] = config.moe_shared_expert_intermediate_size
    for what, size in sizes.items():
        if size % ranks:
            raise UsageError(
                f"{key}={ranks} does not divide the model's {size} {what}. Use a divisor."
            )


def most_requests(suite: str) -> int:
    """The suite's largest batch. An engine reserves Mamba states for that many, and no more."""
    return 64 if suite == "quick" else 320


def state_bytes(config: Any, ranks: int) -> int:
    """The most that one rank keeps for one request in one Mamba layer."""
    inner = config.mamba_num_heads * config.mamba_head_dim
    channels = inner + 2 * config.n_groups * config.ssm_state_size
    return 4 * (inner * config.ssm_state_size + channels * config.conv_kernel) // ranks
