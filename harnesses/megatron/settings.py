"""From a side's config to Megatron's own: the model's shape, our defaults, then `options`."""

import difflib
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, get_args

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.inference.config import InferenceConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.quantization.quant_config import RecipeConfig
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.tuning import set_deterministic_mode

from certify.protocol import Setup, UsageError
from harnesses.megatron import fp8
from harnesses.megatron.compat import layers
from harnesses.megatron.defaults import PAD_EXPERTS, default_sections
from harnesses.megatron.shape import fixed_settings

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
    PAD_EXPERTS,
    "moe_grouped_gemm",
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
    "lr": "The learning rate is grpo.learning_rate",
}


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
        if isinstance(values.get("quant_recipe"), dict):
            values["quant_recipe"] = RecipeConfig.from_config_dict(values["quant_recipe"])
        return kind(**values)

    def changed(self, given: dict[str, Any], kinds: dict[str, Any]) -> list[str]:
        """The settings that are neither the user's nor Megatron's defaults."""
        return sorted(
            {
                field.name
                for name, section in self.sections.items()
                for field in fields(kinds[name])
                if field.name not in given and not _is_default(field, section)
            }
        )

    def as_json(self) -> dict[str, Any]:
        return {key: value for section in self.sections.values() for key, value in section.items()}


def _is_default(field: Any, section: dict[str, Any]) -> bool:
    default = field.default
    spellings = [default, default.name.lower()] if isinstance(default, Enum) else [default]
    return section.get(field.name, default) in spellings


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
    role = setup.role
    fixed = fixed_settings(setup, architecture, device) | fp8.model_settings(setup)
    sections = default_sections(setup, architecture, fixed, device)
    names = {name: {it.name for it in fields(kind)} for name, kind in SECTIONS[role].items()}
    for key, value in setup.side.engine_options.items():
        owners = [name for name in names if key in names[name]]
        _check_option(setup, key, owners, fixed, set().union(*names.values()))
        for owner in owners:
            sections[owner][key] = value
    settings = Settings(fixed, sections)
    if settings.graphs:
        _check_graphs(setup, settings, device)
    fp8.check_settings(setup, settings.as_json())
    _check_libraries(setup, settings, device)
    _check_sequence_parallel(setup, settings)
    if settings.model.get("batch_invariant_mode") and fixed.get("is_hybrid_model"):
        set_deterministic_mode(True)  # Megatron's error asks for a variable that it does not read.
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


def _check_graphs(setup: Setup, settings: Settings, device: torch.device) -> None:
    if setup.role == "training" or device.type != "cuda":
        raise UsageError(f"{setup.role}.options.cuda_graph_impl is only for generation on a GPU.")
    optimised = settings.model["transformer_impl"] == "inference_optimized"
    if setup.side.layout.ep > 1 and bool(settings.model.get(PAD_EXPERTS)) == optimised:
        raise UsageError(
            f"With CUDA graphs and expert parallelism, Megatron needs {PAD_EXPERTS} on all but its "
            f"inference_optimized layers, which refuse it. Remove generation.options.{PAD_EXPERTS}."
        )


def _check_sequence_parallel(setup: Setup, settings: Settings) -> None:
    """Megatron asserts these only as it builds or runs the model."""
    role, side = setup.role, setup.side
    if side.layout.tp == 1 or side.layout.sequence_parallel or side.stack == "invariant":
        return
    optimised = settings.model["transformer_impl"] == "inference_optimized"
    if optimised or (role == "training" and "num_moe_experts" in settings.fixed):
        what = "inference_optimized layers" if optimised else "experts in training"
        raise UsageError(
            f"Megatron's {what} need sequence parallelism at {role}.layout.tp={side.layout.tp}. "
            f"Set {role}.layout.sequence_parallel=true."
        )


def _check_option(
    setup: Setup, key: str, owners: list[str], fixed: dict[str, Any], known: set[str]
) -> None:
    where = f"{setup.role}.options.{key}"
    if key in UNSUPPORTED:
        raise UsageError(f"{UNSUPPORTED[key]}. Remove {where}.")
    if key == "logprobs_mode" and setup.side.stack == "invariant":
        raise UsageError(f"Under stack=invariant, logprobs come from our kernel. Remove {where}.")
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
