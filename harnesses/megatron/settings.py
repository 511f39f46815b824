"""From a side's config to Megatron's own: the model's shape, our defaults, then `options`."""

import difflib
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, get_args

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.inference.config import InferenceConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer.transformer_config import TransformerConfig

from certify.protocol import Setup, UsageError
from harnesses.megatron.compat import layers
from harnesses.megatron.shape import fixed_settings
from harnesses.models import hybrid
from harnesses.models.architecture import head_size

SECTIONS = {
    "generation": {"model": TransformerConfig, "inference": InferenceConfig},
    "training": {
        "model": TransformerConfig,
        "ddp": DistributedDataParallelConfig,
        "optimizer": OptimizerConfig,
    },
}
GRAPH_SETTINGS = (
    "cuda_graph_impl",
    "cuda_graph_warmup_steps",
    "inference_cuda_graph_scope",
    "inference_rng_tracker",
)
# The other settings of a model choose kernels, and the invariant stack replaces those.
INVARIANT_SETTINGS = (
    *GRAPH_SETTINGS,
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "transformer_impl",
)
UNSUPPORTED = {
    "context_parallel_size": "Context parallelism is not supported",
    "virtual_pipeline_model_parallel_size": "Interleaved pipelines are not supported",
    "num_speculative_tokens": "Speculative decoding is not supported",
    "disaggregation_role": "Disaggregated serving is not supported",
    "disaggregation_shards": "Disaggregated serving is not supported",
    "start_suspended": "certify never suspends the engine",
    "sampling_backend": "certify samples by itself, with keyed noise",
    "logprobs_mode": "certify compares both raw and processed logprobs",
    "lr": "The learning rate is grpo.learning_rate",
}
MAX_REQUESTS = 512


@dataclass(frozen=True)
class Settings:
    """Keyword arguments for each of Megatron's configs. A side has only those of its role."""

    fixed: dict[str, Any]  # The model's shape and layout.
    sections: dict[str, dict[str, Any]]

    @property
    def model(self) -> dict[str, Any]:
        return self.sections["model"]

    @property
    def graphs(self) -> bool:
        return self.model.get("cuda_graph_impl") == "local"

    def build(self, section: str, kind: Any, **more: Any) -> Any:
        values = self.sections[section] | more
        for field in fields(kind):
            if field.name in self.sections[section]:
                _check_type(field.name, values[field.name], field.type)
            if isinstance(field.default, Enum) and isinstance(values.get(field.name), str):
                values[field.name] = type(field.default)[_member(field.default, values[field.name])]
        return kind(**values)

    def as_json(self) -> dict[str, Any]:
        return {key: value for section in self.sections.values() for key, value in section.items()}


def _check_type(name: str, value: Any, annotation: Any) -> None:
    """Megatron checks no types: it would take any text for true, or fail only once it is loaded."""
    kinds = set(get_args(annotation) or [annotation])
    if value is None and type(None) in kinds:
        return
    kinds.discard(type(None))
    if kinds == {bool} and not isinstance(value, bool):
        raise ValueError(f"{name}={value!r} is not true or false")
    # Its sizes in gigabytes are annotated as integers, and take fractions.
    if kinds == {int} and not name.endswith("_gb") and type(value) is not int:
        raise ValueError(f"{name}={value!r} is not a whole number")
    if kinds <= {int, float} and type(value) not in (int, float):
        raise ValueError(f"{name}={value!r} is not a number")


def _member(example: Enum, text: str) -> str:
    names = {name.lower(): name for name in type(example).__members__}
    if text.lower() not in names:
        raise ValueError(f"{text!r} is no {type(example).__name__}. Use {', '.join(names)}")
    return names[text.lower()]


def resolve(setup: Setup, architecture: Any, device: torch.device) -> Settings:
    """Raise `UsageError` for whatever Megatron would refuse or ignore."""
    role, fixed = setup.role, fixed_settings(setup, architecture, device)
    sections = {"model": _model_defaults(setup, fixed, device)}
    if role == "generation":
        sections["inference"] = _inference_defaults(setup, architecture, fixed)
    else:
        sharded = {"use_distributed_optimizer": setup.rank.count > 1}
        sections["ddp"] = sharded | {"grad_reduce_in_fp32": True}
        sections["optimizer"] = sharded | {"weight_decay": 0.0}
    names = {name: {it.name for it in fields(kind)} for name, kind in SECTIONS[role].items()}
    for key, value in setup.side.engine_options.items():
        owners = [name for name in names if key in names[name]]
        _check_option(setup, key, owners, fixed, set().union(*names.values()))
        for owner in owners:
            sections[owner][key] = value
    settings = Settings(fixed, sections)
    if settings.graphs:
        if role == "training" or device.type != "cuda":
            raise UsageError(f"{role}.options.cuda_graph_impl is only for generation on a GPU.")
        # A later pipeline stage gets its input outside the arguments that a whole graph copies.
        scope = "block" if setup.side.layout.pp == 1 else "layer"
        graph_defaults = {"inference_cuda_graph_scope": scope, "inference_rng_tracker": True}
        if setup.side.stack == "invariant":  # Nothing tunes itself, so one pass compiles it all.
            graph_defaults["cuda_graph_warmup_steps"] = 1
        sections["model"] = graph_defaults | sections["model"]
        sections["inference"].setdefault("num_cuda_graphs", 4)
    _check_libraries(setup, settings, device)
    try:
        for name, kind in SECTIONS[role].items():
            settings.build(name, kind, **(fixed if name == "model" else {}))
    except (AssertionError, ValueError, TypeError, ImportError) as error:
        raise UsageError(f"Megatron refuses the settings of {role}: {error}") from None
    if role == "generation":
        _check_budgets(sections["inference"], setup.side.layout.tp)
    return settings


def _check_budgets(inference: dict[str, Any], tp: int) -> None:
    """The engine checks these only when it starts, after the model has loaded."""
    for key in "max_requests", "max_tokens", "max_sequence_length", "block_size_tokens":
        unit = tp if key in ("max_requests", "max_tokens") else 1
        if not inference[key] or inference[key] < 0 or inference[key] % unit:
            wanted = f"multiple of tp={unit}" if unit > 1 else "number"
            raise UsageError(f"generation.options.{key} must be a positive {wanted}.")
    if (requests := inference["max_requests"]) > (tokens := inference["max_tokens"]):
        raise UsageError(
            f"generation.options.max_requests={requests} is more than max_tokens={tokens}. "
            "Lower it."
        )


def _model_defaults(setup: Setup, fixed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    stack, generating = setup.side.stack, setup.role == "generation"
    with_te = stack == "native" or (stack == "stock" and layers.HAVE_TE and device.type == "cuda")
    defaults: dict[str, Any] = {"transformer_impl": "transformer_engine" if with_te else "local"}
    if moe := "num_moe_experts" in fixed:
        defaults |= {
            "moe_grouped_gemm": with_te,
            "moe_token_dispatcher_type": "alltoall",
            "moe_router_load_balancing_type": "none",
        }
        # Megatron's defaults here set aside memory for kernels that only `native` runs.
        if stack != "native" or setup.side.layout.ep * setup.side.layout.etp == 1:
            defaults["inference_moe_token_dispatcher_type"] = "nccl"
        if stack != "native":
            defaults["inference_grouped_gemm_backend"] = "torch"
    if stack == "native":
        defaults |= {
            "batch_invariant_mode": True,
            "attention_backend": "flash",
            "flash_attention_version": 3 if layers.FLASH_VERSIONS[:1] == [3] else 4,
            "bias_activation_fusion": True,
        }
        if generating:
            defaults["transformer_impl"] = "inference_optimized"
    # A graph cannot hold a wait for the host, as in gloo or in per-expert products.
    waits = moe and (stack == "stock" or (stack == "invariant" and _loops_over_experts(setup)))
    on_own_gpus = device.type == "cuda" and setup.rank.count <= torch.cuda.device_count()
    if generating and on_own_gpus and not waits:
        defaults["cuda_graph_impl"] = "local"
    return defaults


def _loops_over_experts(setup: Setup) -> bool:
    return setup.config.expert_slices > 1 or "linear" in setup.side.kernels


def _inference_defaults(setup: Setup, architecture: Any, fixed: dict[str, Any]) -> dict[str, Any]:
    side, context = setup.side, architecture.max_position_embeddings
    # FlashAttention 2 reads pages of 256 tokens only.
    block = 32 if side.stack == "invariant" or "attention" in side.kernels else 256
    tokens = max(context + 2 * block, MAX_REQUESTS * max(block, 64))
    if setup.timed:
        tokens = max(context, setup.config.bench.cache_tokens(block)) + 2 * block
    kv_heads = max(1, architecture.num_key_value_heads // side.layout.tp)
    stage = -(-architecture.num_hidden_layers // side.layout.pp)
    unit, state_bytes = 64 * side.layout.tp, 0
    requests = MAX_REQUESTS // unit * unit
    if is_hybrid := hybrid.is_hybrid(architecture):
        requests = -(-hybrid.most_requests(setup.config.suite) // unit) * unit
        asked, pattern = side.options.get("max_requests"), architecture.hybrid_override_pattern
        slots = (asked if isinstance(asked, int) else requests) + 1  # One serves idle passes.
        each = pattern.count(hybrid.MAMBA) * hybrid.state_bytes(architecture, side.layout.tp)
        state_bytes = slots * each
        stage = pattern.count(hybrid.ATTENTION)
    token_bytes = 2 * stage * kv_heads * head_size(architecture) * fixed["params_dtype"].itemsize
    return {
        "block_size_tokens": block,
        "buffer_size_gb": (tokens * token_bytes + state_bytes) / 2**30,
        "max_requests": requests,
        "max_tokens": 8192 // unit * unit,
        "max_sequence_length": context,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": not is_hybrid,
        "async_sched_mode": "legacy",
        "gc_mode": "default",
    }


def _check_option(
    setup: Setup, key: str, owners: list[str], fixed: dict[str, Any], known: set[str]
) -> None:
    where = f"{setup.role}.options.{key}"
    if key in UNSUPPORTED:
        raise UsageError(f"{UNSUPPORTED[key]}. Remove {where}.")
    if key in fixed or key == "batch_invariant_mode":
        raise UsageError(f"{where} follows from model, layout, precision and stack. Set those.")
    if not owners:
        near = difflib.get_close_matches(key, known, n=1)
        kinds = " or ".join(kind.__name__ for kind in SECTIONS[setup.role].values())
        hint = f"Did you mean {near[0]}?" if near else "Remove it."
        raise UsageError(f"{where} is no setting of Megatron's {kinds}. {hint}")
    if owners == ["model"] and setup.side.stack == "invariant" and key not in INVARIANT_SETTINGS:
        raise UsageError(
            f"{where} would be ignored under stack=invariant, which has its own kernels. Remove "
            "it, or use stack=native or stock."
        )
    if key == "recompute_granularity" and setup.config.router_replay:
        raise UsageError(f"router_replay does not reach recomputed layers. Remove {where}.")


def _check_libraries(setup: Setup, settings: Settings, device: torch.device) -> None:
    role, side = setup.role, setup.side
    layer_kind = settings.model["transformer_impl"]
    if layer_kind != "local" and not (layers.HAVE_TE and device.type == "cuda"):
        raise UsageError(
            f"{role}.stack={side.stack} with transformer_impl={layer_kind} needs Transformer "
            f"Engine and a GPU. Install transformer-engine there, or use {role}.stack=invariant."
        )
    if side.stack == "invariant":
        if layer_kind == "inference_optimized":
            raise UsageError(f"{role}.options.transformer_impl={layer_kind} needs stack=native.")
        return
    if others := sorted(set(side.kernels) - {"attention"}):
        raise UsageError(
            f"{role}.kernels.{others[0]} needs {role}.stack=invariant. Under {side.stack}, only "
            "attention can be replaced."
        )
    oldest = 3 if side.stack == "native" else 2 if role == "generation" else 0
    found = max(layers.FLASH_VERSIONS, default=0) if device.type == "cuda" else 0
    if found < oldest and not side.kernels:
        raise UsageError(
            f"{role}.stack={side.stack} needs FlashAttention {oldest} or later and a GPU. Install "
            f"it, or name ours: {role}.kernels.attention=harnesses.kernels:attention"
        )
