"""Everything that we rely on inside Transformers, each checked before it is used."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import transformers
from packaging.version import Version

from certify.protocol import UsageError

OLDEST = "5.17"
ATTENTION = "certify_invariant"
ROW_PARALLEL = ("o_proj", "down_proj")
# The end of a module's class name, and the attributes that our forward pass for it reads.
MODULE_KINDS = {
    "RMSNorm": ("weight", "variance_epsilon"),
    "RotaryEmbedding": (),
    "MLP": ("gate_proj", "up_proj", "down_proj"),
    "TopKRouter": ("weight", "top_k"),
    "Experts": ("gate_up_proj", "down_proj"),
}
# What Transformers calls a GraniteMoE tensor in memory, and what its checkpoints call it.
GRANITE_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


def check_version() -> None:
    if Version(transformers.__version__) < Version(OLDEST):
        raise UsageError(f"Transformers is {transformers.__version__}. Install {OLDEST} or later.")


def module_kind(module: torch.nn.Module) -> str | None:
    if type(module) is torch.nn.Linear:
        return "Linear"
    for kind, attributes in MODULE_KINDS.items():
        if type(module).__name__.endswith(kind):
            _require(module, *attributes)
            return kind
    return None


def cache_of(inputs: dict[str, Any]) -> Any:
    """Newer releases call a forward pass's `past_key_values` argument `cache`."""
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def cache_argument(model: Any) -> str:
    known = inspect.signature(model.forward).parameters
    return "cache" if "cache" in known else "past_key_values"


def router_normalizes(config: Any) -> bool:
    """GraniteMoE takes its softmax over the chosen experts, which is the same thing."""
    return config.model_type == "granitemoe" or config.norm_topk_prob


def router_output(config: Any, probs: torch.Tensor, ids: torch.Tensor) -> tuple[Any, ...]:
    """In the order that the block expects, with None for the logits that only a loss reads."""
    return (ids, probs, None) if config.model_type == "granitemoe" else (None, probs, ids)


def router_parts(config: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
    """A router's (logits, probs, ids)."""
    return output[::-1] if config.model_type == "granitemoe" else output


def use_attention(model: Any, attention: Callable[..., Any]) -> None:
    """With no mask function registered under its name, Transformers builds no mask for it."""
    _require(model.config, "_attn_implementation")
    transformers.AttentionInterface.register(ATTENTION, attention)
    model.config._attn_implementation = ATTENTION


def let_rotary_be_a_function(model: Any) -> None:
    """Where a rotary module returns a function in place of cos, apply that to q and k.

    Attention layers call a global of their module. Other models in the process pass tensors, and
    still reach the original.
    """
    modeling: Any = sys.modules[type(model.base_model).__module__]
    _require(modeling, "apply_rotary_pos_emb")
    original = modeling.apply_rotary_pos_emb
    if hasattr(original, "takes_functions"):
        return

    @wraps(original, updated=())
    def apply(q: torch.Tensor, k: torch.Tensor, cos: Any, *args: Any, **kwargs: Any) -> Any:
        return (cos(q), cos(k)) if callable(cos) else original(q, k, cos, *args, **kwargs)

    apply.takes_functions = True  # type: ignore[attr-defined]
    modeling.apply_rotary_pos_emb = apply


def rebuild_rotary(model: Any, device: torch.device) -> None:
    """A model made on the meta device has no values in its rotary buffers."""
    _require(model.base_model, "rotary_emb")
    model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config).to(device)


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise UsageError(
                f"Transformers {transformers.__version__} has no {name} in "
                f"{getattr(owner, '__name__', type(owner).__name__)}, which certify relies on. "
                f"Install a release closer to {OLDEST}."
            )
