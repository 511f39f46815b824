"""The insides of Megatron's layers, and the libraries that they find."""

import copy
from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import WrappedTorchNorm
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import attention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import is_layer_window_attention

from harnesses.megatron.compat import require

# What `flash_attention_version` may be here, best first.
FLASH_VERSIONS = [
    version
    for version, found in [
        (4, attention.HAVE_FA4),
        (3, attention.HAVE_FA3),
        (2, attention.flash_attn_varlen_func is not None),
    ]
    if found
]
HAVE_TE: bool = transformer_engine.HAVE_TE


def waive_flash_attention() -> None:
    """Attention asserts that FlashAttention is there, even once ours has taken its place."""
    attention.HAVE_FA4 = True
    if attention.rearrange is None:  # einops comes with FlashAttention.
        attention.rearrange = _merge_heads


def _merge_heads(x: torch.Tensor, pattern: str) -> torch.Tensor:
    assert pattern == "s b h d -> s b (h d)"
    return x.flatten(2)


def torch_norm(config: Any, hidden_size: int, eps: float = 0, **_: Any) -> torch.nn.Module:
    """Megatron's own, which refuses sequence parallelism only for want of this mark.

    If it is zero-centred, only the kernels can run it.
    """
    whole = copy.copy(config)
    whole.sequence_parallel = whole.layernorm_zero_centered_gamma = False
    norm = WrappedTorchNorm(whole, hidden_size, eps or config.layernorm_epsilon)
    norm.weight.sequence_parallel = config.sequence_parallel
    norm.zero_centered_gamma = config.layernorm_zero_centered_gamma
    return norm


def is_centred(norm: Any) -> bool:
    """Whether it multiplies by 1 + weight."""
    return getattr(norm, "zero_centered_gamma", False)


def is_plain_norm(norm: Any, config: Any) -> bool:
    weighted = hasattr(norm, "weight") and getattr(norm, "bias", None) is None
    return weighted and is_centred(norm) == config.layernorm_zero_centered_gamma


def is_summed(config: Any, parameter: torch.Tensor) -> bool:
    """Whether `finalize_model_grads` adds up the TP ranks' gradients, for a mark that it has."""
    scattered = config.sequence_parallel and getattr(parameter, "sequence_parallel", False)
    return scattered or getattr(parameter, "sum_gradients_across_tp_domain", False)


def bias_of(linear: Any) -> torch.Tensor | None:
    """Transformer Engine has an empty one in place of none."""
    return linear.bias if linear.bias is not None and linear.bias.numel() else None


class CoreAttention(torch.nn.Module):
    """The parameter of Megatron's own, whose local form refuses context parallelism."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)


def sinks(module: Any) -> Any:
    """Of an attention layer, or None."""
    return getattr(module.core_attention, "softmax_offset", None)


def softmax_scale(module: Any, q: torch.Tensor) -> float:
    scale = module.config.softmax_scale
    return q.shape[-1] ** -0.5 if scale is None else scale


def window(module: Any) -> int | None:
    """Of an attention layer. Megatron counts the keys before a query's own, and -1 is all."""
    size, skipped = module.config.window_size, module.config.window_attn_skip_freq
    slides = is_layer_window_attention(size, skipped, module.layer_number) and size[0] >= 0
    return size[0] + 1 if slides else None


def logits_dtype(head: Any) -> torch.dtype | None:
    """The one that a newer release's output layer may be built to return."""
    return getattr(head, "output_dtype", None)


def refresh_copies(module: Any) -> None:
    """Of weights, which newer releases keep for inference."""
    if isinstance(module, MegatronModule) and hasattr(module, "refresh_cache"):
        module.refresh_cache()


def cached(module: Any, context: Any, q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Append keys and values to the cache. Returns its key pages, value pages and block table."""
    require(module, "_adjust_key_value_for_inference")
    _, keys, values, _, _, table = module._adjust_key_value_for_inference(context, q, k, v, None)
    return keys, values, table


def expert_weights(experts: Any, linear: str, kind: str = "weight") -> list[torch.nn.Parameter]:
    """Of each local expert's `linear_fc1` or `linear_fc2`, from a sequential or a grouped MLP."""
    if hasattr(experts, "local_experts"):
        # Every pass asks, and a module's attributes are ten times slower than its dictionaries.
        return [it._modules[linear]._parameters[kind] for it in experts.local_experts]
    grouped = getattr(experts, linear)
    return [getattr(grouped, f"{kind}{index}") for index in range(experts.num_local_experts)]


def expert_linears(experts: Any) -> list[Any]:
    """The modules that own the experts' weights."""
    owners = getattr(experts, "local_experts", [experts])
    return [it._modules[linear] for it in owners for linear in ("linear_fc1", "linear_fc2")]


def announce_use(module: Any) -> None:
    """Run the pre-hooks of a module whose weights are about to be read without calling it.

    Under `overlap_param_gather`, these gather what the other ranks' optimizers have updated.
    """
    for key, hook in [*module._forward_pre_hooks.items()]:
        hook(module, (), {}) if key in module._forward_pre_hooks_with_kwargs else hook(module, ())


def widen_bias(router: Any) -> None:
    """Casting a model rounds this buffer. Megatron widens it again, but only once it routes."""
    if router.expert_bias is not None:
        router.expert_bias.data = router.expert_bias.data.float()


def misgrouped(experts: Any) -> list[Any]:
    """Without EP, older releases reduce these over the dense DP ranks, even if ETP is not TP."""
    config = experts.config
    apart = config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    return [it for it in experts.parameters() if apart and getattr(it, "allreduce", True)]


def mark_experts(experts: Any) -> None:
    """Have Megatron add up the gradients of an expert's copies, and of no other expert."""
    for parameter in misgrouped(experts):
        parameter.allreduce = False
    if experts.config.add_bias_linear:
        for bias in expert_weights(experts, "linear_fc2", "bias"):
            vars(bias)["sequence_parallel"] = False


def norm_weight(norm: Any, linear: Any) -> torch.nn.Parameter:
    """Transformer Engine keeps a norm's weight in the linear that follows it."""
    return norm.weight if hasattr(norm, "weight") else linear.layer_norm_weight
