"""Switch the invariant kernels on for the vLLM engines that this process builds."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from certify.core.spec import Attention, ModelSpec, MoE
from certify.protocol import UsageError
from harnesses.kernels import Kernels
from harnesses.limits.models import check_invariant, check_tensor_parallel
from harnesses.limits.releases import naming_seams, untested
from harnesses.models.architecture import spec_of
from harnesses.vllm import compat, inspection, logprobs
from harnesses.vllm.plugin import EXPERT_SLICES, ROW_SLICES


@dataclass
class Arithmetic:
    kernels: Kernels = field(default_factory=Kernels)
    row_slices: int | None = None  # Over all ranks. None is one for each.
    expert_slices: int | None = None
    router_dtype: torch.dtype = torch.float32
    quantise: Callable[[Any], None] = lambda model: None  # Before the model first runs.
    operators: set[str] = field(default_factory=set)  # Those installed on this rank, once loaded.


_arithmetic: Arithmetic


def use(arithmetic: Arithmetic) -> None:
    """Every engine that is built from now on gets these kernels."""
    global _arithmetic
    _arithmetic = arithmetic
    _attach()


@cache
@naming_seams("vllm")
def _attach() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "harnesses.vllm.attention.InvariantBackend")
    compat.wrap(EngineArgs, "create_engine_config", _configure)
    compat.around_loading(_prepare, _install, **inspection.METHODS)


@naming_seams("vllm")
def _configure(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.platforms import current_platform

    _refuse_other_kernels(arguments)
    arguments.attention_backend = "CUSTOM"
    if current_platform.is_cuda():
        arguments.moe_backend = "triton"  # It never runs, but leaves the weights as they are.
        # CUDA graphs without torch.compile, which is free to round differently.
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
    config = create(arguments, *args, **kwargs)
    _check(config, _arithmetic)
    compat.skip_jit_warmup(config)  # It would compile the kernels that we replace.
    return config


def _refuse_other_kernels(arguments: Any) -> None:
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


def _check(config: Any, arithmetic: Arithmetic) -> None:
    model, parallel = config.model_config, config.parallel_config
    architecture = model.hf_config
    check_invariant(spec := spec_of(architecture))
    check_tensor_parallel("tensor_parallel_size", parallel.tensor_parallel_size, spec)
    gaps = {
        "quantization": model.quantization,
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
    if spec.mamba:
        states = config.cache_config
        gaps |= {
            "cached Mamba prefixes (enable_prefix_caching)": states.enable_prefix_caching,
            "a mamba_ssm_cache_dtype other than float32": states.mamba_ssm_cache_dtype != "float32",
            "a mamba_cache_dtype of its own": states.mamba_cache_dtype not in ("auto", "float32"),
            "a pipeline stage without attention or experts": _has_a_bare_stage(config, spec),
        }
    if model.is_moe:
        gaps |= {
            "experts across data-parallel ranks": parallel.data_parallel_size > 1,
            "CUDA graphs over sliced experts (set enable_expert_parallel or enforce_eager)": (
                config.compilation_config.cudagraph_mode.name != "NONE"
                and (arithmetic.expert_slices or _splits(config)[1]) > 1
            ),
            "experts that move (enable_eplb)": parallel.enable_eplb,
            "a round-robin placement of experts": parallel.expert_placement_strategy != "linear",
            "a shared expert": getattr(architecture, "shared_expert_intermediate_size", 0),
            "experts in the Transformers back end": model.using_transformers_backend(),
        }
    if missing := [gap for gap, present in gaps.items() if present]:
        raise UsageError(
            f"The invariant stack for vLLM does not cover {' or '.join(missing)}. "
            "Change that setting, or use vLLM's own kernels."
        )
    asked = {ROW_SLICES: arithmetic.row_slices, EXPERT_SLICES: arithmetic.expert_slices}
    for (name, slices), ranks in zip(asked.items(), _splits(config), strict=True):
        if slices and slices % ranks:
            raise UsageError(
                f"{name}={slices} is no multiple of tensor_parallel_size={ranks}. "
                "Use the least common multiple of the two engines' sizes."
            )


def _has_a_bare_stage(config: Any, spec: ModelSpec) -> bool:
    """vLLM builds each stage of a hybrid around both."""
    from vllm.distributed.utils import get_pp_indices

    pattern = [type(block) for (block,) in spec.layers]
    count = config.parallel_config.pipeline_parallel_size
    stages = (pattern[slice(*get_pp_indices(len(pattern), it, count))] for it in range(count))
    needed = {Attention, MoE} & set(pattern)
    return any(needed - set(stage) for stage in stages)


def _splits(config: Any) -> tuple[int, int]:
    """The ranks that share a row-parallel linear, and those that share an expert."""
    parallel = config.parallel_config
    whole = parallel.enable_expert_parallel or not config.model_config.is_moe
    return parallel.tensor_parallel_size, 1 if whole else parallel.tensor_parallel_size


@naming_seams("vllm")
def _prepare(runner: Any) -> None:
    if spec_of(runner.vllm_config.model_config.hf_config).mamba:
        importlib.import_module("harnesses.vllm.mamba")


@naming_seams("vllm")
def _install(runner: Any) -> None:
    from vllm.logger import init_logger

    from harnesses.vllm.layers import Layers

    config, kernels = runner.vllm_config, _arithmetic.kernels
    _check(config, _arithmetic)  # Again, for a config that no `EngineArgs` made.
    tp, etp = _splits(config)
    forwards = Layers(
        kernels,
        config.model_config.hf_config,
        spec_of(config.model_config.hf_config),
        row_slices=_arithmetic.row_slices or tp,
        expert_slices=_arithmetic.expert_slices or etp,
        router_dtype=_arithmetic.router_dtype,
        device=runner.device,
    )
    _arithmetic.operators = forwards.install(runner.get_model())
    _arithmetic.quantise(runner.get_model())
    if sampler := compat.sampler_of(runner):
        logprobs.install(sampler, kernels)
        _arithmetic.operators.add("logprobs")
    logger = init_logger("vllm.certify")
    logger.info("certify's invariant kernels are installed.")
    for note in untested("vllm"):
        logger.warning(note)
