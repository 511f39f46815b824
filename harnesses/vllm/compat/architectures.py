"""Which of its model classes vLLM builds, and what those read from a config."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import prod
from typing import Any

from certify.families import wraps_a_family
from harnesses.vllm.compat.seams import require

# On a GPU, newer releases take classes for these whose layers call fused kernels in place of their
# modules, and leave all-reduces to the next norm. The ones for every other device do neither.
PORTABLE = {
    f"{family}For{task}": "vllm.model_executor.models.qwen3_5"
    for family in ("Qwen3_5", "Qwen3_5Moe")
    for task in ("CausalLM", "ConditionalGeneration")
}
# Keys that change what vLLM computes, and that Transformers ignores.
OWN_KEYS = "index_topk", "layer_scale", "linear_allow_neg_eigval", "llama_4_scaling", "qkv_bias"


def use_portable_models() -> None:
    from vllm import ModelRegistry

    for name in PORTABLE.keys() & ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(name, f"{PORTABLE[name]}:{name}")


def lacks_class(name: str) -> bool:
    """Older releases have Qwen3.5 only inside its multimodal model."""
    from vllm import ModelRegistry

    return name in PORTABLE and name not in ModelRegistry.get_supported_archs()


def state_bytes(config: Any) -> int:
    """The most that a hybrid keeps for one request in one layer, on one rank."""
    from vllm import ModelRegistry

    model = config.model_config
    network, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    require(network, "get_mamba_state_shape_from_config")
    return 4 * sum(map(prod, network.get_mamba_state_shape_from_config(config)))


def text_config(model_config: Any) -> Any:
    wrapped = wraps_a_family(model_config.hf_config.model_type)
    return model_config.hf_text_config if wrapped else model_config.hf_config


def text_model(runner: Any) -> Any:
    network = runner.get_model()
    return getattr(network, "language_model", network)


def takes_media(model_config: Any) -> bool:
    media = model_config.multimodal_config
    return bool(media and (media.enable_mm_embeds or not media.language_model_only))


def own_keys(architecture: Any) -> list[str]:
    return [key for key in OWN_KEYS if getattr(architecture, key, None)]


@contextmanager
def building_latent_attention(architecture: Any) -> Iterator[None]:
    """vLLM's DeepSeek needs two keys that Transformers does not save, and renames its RoPE."""
    vars(architecture).setdefault("topk_method", "noaux_tc")
    vars(architecture).setdefault("scoring_func", "sigmoid")
    rope = deepcopy(architecture.rope_parameters)
    yield
    architecture.rope_parameters = rope
