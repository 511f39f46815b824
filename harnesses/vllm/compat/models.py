"""The modules of vLLM's models, and the attributes that we read."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from certify.protocol import UsageError
from harnesses.limits.vllm import version
from harnesses.vllm.compat.seams import require

NORMED_ATTENTION = "qkv_proj", "q_size", "kv_size", "q_norm", "k_norm", "attn", "o_proj"
# A class in a module's ancestry, the kind of module that it makes, and the attributes that we read.
MODULE_KINDS = {
    "RowParallelLinear": ("row_parallel_linear", ("weight", "bias", "tp_size", "return_bias")),
    "LinearBase": ("linear", ("weight", "bias", "return_bias")),
    "ParallelLMHead": ("head", ("weight", "quant_method")),
    "RMSNorm": ("rms_norm", ("weight", "variance_epsilon")),
    "GemmaRMSNorm": ("rms_norm", ("weight", "variance_epsilon")),
    "SiluAndMul": ("swiglu", ()),
    "GeluAndMul": ("geglu", ()),
    "Attention": ("attention", ("impl",)),
    "Qwen3NextAttention": ("gated_attention", (*NORMED_ATTENTION, "rotary_emb")),
    "MultiHeadLatentAttentionWrapper": ("latent", ()),
    "QwenGatedDeltaNetAttention": (
        "delta",
        ("in_proj_qkvz", "in_proj_ba", "conv1d", "A_log", "dt_bias", "norm", "out_proj"),
    ),
    "MambaMixer2": ("mamba", ("in_proj", "conv1d", "A", "D", "dt_bias", "norm", "out_proj")),
}
# Each model has classes of its own for these kinds, so they are known by their children.
BLOCK_KINDS = (
    ("mixture", {"gate", "experts"}),
    ("mixture", {"router", "experts"}),
    ("squared_relu", {"up_proj", "down_proj", "act_fn"}),
)


def module_kind(module: torch.nn.Module) -> str | None:
    ancestry = {base.__name__ for base in type(module).__mro__}
    for name, (kind, attributes) in MODULE_KINDS.items():
        if name in ancestry:
            require(module, *attributes)
            return kind
    children = {name for name, _ in module.named_children()}
    if "gate_proj" in children:  # A gated MLP from Transformers, which has the same three.
        return None
    return next((kind for kind, names in BLOCK_KINDS if names <= children), None)


def normalises_heads(module: torch.nn.Module) -> bool:
    """Whether it is plain attention with a norm on each query and key."""
    known = type(module).__name__ in ("Qwen3Attention", "Qwen3MoeAttention", "Gemma3Attention")
    if found := known and hasattr(module, "q_norm"):
        require(module, *NORMED_ATTENTION)
    return found


def may_take_output(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The oldest releases give the delta rule and gated attention a buffer for their result."""

    def either(*args: Any, output: Tensor | None = None, **kwargs: Any) -> Tensor:
        result = forward(*args, **kwargs)
        return result if output is None else output.copy_(result)

    return either


def attention_context(layer: Any) -> tuple[Any, Tensor, Tensor]:
    """In this pass: what its back end built, its cache, and each row's slot there."""
    from vllm.model_executor.layers.attention.attention import get_attention_context

    built, _, cache, slots = get_attention_context(layer.layer_name)
    return built, cache, slots


def derives_weights(module: torch.nn.Module) -> bool:
    """Whether it is vLLM's own latent attention, whose parameters come from `kv_b_proj`'s."""
    return type(module).__name__ == "MLAAttention"


def load_weights(network: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    try:
        network.load_weights(tensors)
    except KeyError as error:
        if not str(error.args[0]).endswith(".experts.w13_weight"):
            raise
        raise UsageError(
            f"vLLM {version()} cannot load this model's experts in BF16. "
            "Install a release that can, such as 0.26.0."
        ) from None


def gate(block: Any) -> Any:
    """The linear that scores a mixture's experts."""
    return block.gate if hasattr(block, "gate") else block.router


def routers(network: Any) -> dict[str, Any]:
    """For each MoE block's path, the function that subscribes to its router's choices."""
    blocks = {path: it for path, it in network.named_modules() if module_kind(it) == "mixture"}
    for block in blocks.values():
        require(block.experts.router, "set_capture_fn")
    return {path: block.experts.router.set_capture_fn for path, block in blocks.items()}


def routed_experts(block: Any) -> Any:
    """The owner of a mixture's `w13_weight`, `w2_weight` and `expert_map`."""
    require(block.experts, "routed_experts", "router")
    require(block.experts.routed_experts, "w13_weight", "w2_weight", "expert_map")
    return block.experts.routed_experts


def local_experts(block: Any) -> list[int]:
    """The ids of the experts on this rank, in the order of its weights."""
    experts = routed_experts(block)
    if experts.expert_map is None:
        return list(range(len(experts.w2_weight)))
    return (experts.expert_map[: len(gate(block).weight)] >= 0).nonzero()[:, 0].tolist()


def backends(network: Any) -> dict[str, str]:
    """The implementations that vLLM chose for a model."""
    found = {"model_class": type(network).__name__}
    for module in network.modules():
        if hasattr(module, "attn_backend"):
            found["attention_backend"] = module.attn_backend.__name__
        elif module_kind(module) == "mixture":
            method = routed_experts(module).quant_method
            require(method, "unquantized_backend")
            found["moe_backend"] = method.unquantized_backend.name
    return found
