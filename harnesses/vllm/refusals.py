"""The models and settings of an engine that the invariant stack does not cover."""

from typing import Any

import torch

from certify.core.spec import Attention, LatentAttention, ModelSpec, MoE
from certify.protocol import UsageError
from harnesses.limits.models import check_invariant, check_tensor_parallel
from harnesses.limits.vllm import COVERS
from harnesses.models.architecture import spec_of
from harnesses.vllm import compat
from harnesses.vllm.plugin import EXPERT_SLICES, ROW_SLICES


def check_kernels(arguments: Any) -> None:
    from vllm import envs

    attention = arguments.attention_backend or arguments.attention_config.backend
    kernels = arguments.kernel_config
    chosen = {
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "attention_backend": attention and getattr(attention, "name", attention) != "CUSTOM",
        "moe_backend": {arguments.moe_backend, kernels.moe_backend} - {"auto", "triton"},
        "linear_backend": {arguments.linear_backend, kernels.linear_backend} - {"auto"},
        "compilation_config.mode": arguments.compilation_config.mode,
    }
    if names := [name for name, present in chosen.items() if present]:
        raise UsageError(
            f"The invariant stack brings its own kernels, and would ignore vLLM's "
            f"{' and '.join(names)}. Leave that unset."
        )


def check_config(config: Any, row_slices: int | None, expert_slices: int | None) -> None:
    model, parallel = config.model_config, config.parallel_config
    architecture = compat.text_config(model)
    check_invariant(spec := spec_of(architecture), COVERS)
    check_tensor_parallel("tensor_parallel_size", parallel.tensor_parallel_size, spec)
    gaps = {
        f"quantization ({model.quantization}: serve the weights in BF16)": model.quantization,
        "images or video (set language_model_only)": compat.takes_media(model),
        "a quantised cache": config.cache_config.cache_dtype != "auto",
        "a head_dtype of its own": model.head_dtype != model.dtype,
        "a max_model_len beyond max_position_embeddings": (
            model.max_model_len > architecture.max_position_embeddings
        ),
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        **compat.newer_features(config),
        "pooling": model.runner_type != "generate",
        "context parallelism": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
        "microbatches (enable_dbo)": parallel.use_ubatching,
    }
    if spec.needs:
        gaps |= {f"{key} in config.json": True for key in compat.own_keys(architecture)}
        gaps["this model in the Transformers back end"] = model.using_transformers_backend()
    if spec.blocks(LatentAttention):
        gaps |= {
            "VLLM_MLA_DISABLE": not model.use_mla,
            # vLLM then scales the residual stream.
            "latent attention in float16": model.dtype == torch.float16,
            "a KV connector with latent attention": config.kv_transfer_config,
        }
    if spec.recurrent:
        states = config.cache_config
        gaps |= {
            "cached prefixes of a hybrid (enable_prefix_caching)": states.enable_prefix_caching,
            "a mamba_ssm_cache_dtype other than float32": states.mamba_ssm_cache_dtype != "float32",
            "a mamba_cache_dtype of its own": states.mamba_cache_dtype not in ("auto", "float32"),
            "a pipeline stage without attention or experts": _has_a_bare_stage(config, spec),
        }
    if model.is_moe:
        gaps |= {
            "experts across data-parallel ranks": parallel.data_parallel_size > 1,
            "CUDA graphs over sliced experts (set enable_expert_parallel or enforce_eager)": (
                config.compilation_config.cudagraph_mode.name != "NONE"
                and (expert_slices or splits(config)[1]) > 1
            ),
            "experts that move (enable_eplb)": parallel.enable_eplb,
            "a round-robin placement of experts": parallel.expert_placement_strategy != "linear",
            "a shared expert": (
                getattr(architecture, "shared_expert_intermediate_size", 0)
                and not any(moe.shared for moe in spec.blocks(MoE))
            ),
            "experts in the Transformers back end": model.using_transformers_backend(),
        }
    if missing := [gap for gap, present in gaps.items() if present]:
        raise UsageError(
            f"The invariant stack for vLLM does not cover {' or '.join(missing)}. "
            "Change that setting, or use vLLM's own kernels."
        )
    asked = {ROW_SLICES: row_slices, EXPERT_SLICES: expert_slices}
    for (name, slices), ranks in zip(asked.items(), splits(config), strict=True):
        if slices and slices % ranks:
            raise UsageError(
                f"{name}={slices} is no multiple of tensor_parallel_size={ranks}. "
                "Use the least common multiple of the two engines' sizes."
            )


def _has_a_bare_stage(config: Any, spec: ModelSpec) -> bool:
    """vLLM builds each stage of a hybrid around both."""
    from vllm.distributed.utils import get_pp_indices

    layers, count = spec.layers, config.parallel_config.pipeline_parallel_size
    stages = [layers[slice(*get_pp_indices(len(layers), it, count))] for it in range(count)]
    kinds = [{type(block) for layer in stage for block in layer} for stage in stages]
    needed = {Attention, MoE} & set().union(*kinds)
    return any(needed - stage for stage in kinds)


def splits(config: Any) -> tuple[int, int]:
    """The ranks that share a row-parallel linear, and those that share an expert."""
    parallel = config.parallel_config
    whole = parallel.enable_expert_parallel or not config.model_config.is_moe
    return parallel.tensor_parallel_size, 1 if whole else parallel.tensor_parallel_size
