"""From a side's config to Megatron's own: the model's shape, our defaults, then `options`."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, get_args

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.inference.config import InferenceConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.quantization.quant_config import RecipeConfig
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from certify.protocol import Setup, UsageError
from harnesses.limits.megatron import PAD_EXPERTS, check_names
from harnesses.megatron import fp8
from harnesses.megatron.compat import layers, mamba
from harnesses.megatron.defaults import default_sections
from harnesses.megatron.shape import fixed_settings

SECTIONS = {
    "generation": {"model": TransformerConfig, "inference": InferenceConfig},
    "training": {
        "model": TransformerConfig,
        "ddp": DistributedDataParallelConfig,
        "optimizer": OptimizerConfig,
    },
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

    def build_model(self) -> Any:
        latent = self.fixed.get("multi_latent_attention")
        return self.build(
            "model", MLATransformerConfig if latent else TransformerConfig, **self.fixed
        )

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


def resolve(setup: Setup, device: torch.device) -> Settings:
    """Raise `UsageError` for whatever Megatron would refuse or ignore."""
    role = setup.role
    fixed = fixed_settings(setup, device) | fp8.model_settings(setup)
    sections = default_sections(setup, fixed, device)
    names = {name: {it.name for it in fields(kind)} for name, kind in SECTIONS[role].items()}
    check_names(setup, names, fixed)
    for name, known in names.items():
        sections[name] |= {key: it for key, it in setup.side.engine_options.items() if key in known}
    settings = Settings(fixed, sections)
    if settings.graphs:
        _check_graphs(setup, settings, device)
    fp8.check_settings(setup, settings.as_json())
    _check_libraries(setup, settings, device)
    if settings.model.get("batch_invariant_mode") and fixed.get("is_hybrid_model"):
        mamba.make_deterministic()
    try:
        for name, kind in SECTIONS[role].items():
            settings.build_model() if name == "model" else settings.build(name, kind)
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


def _check_libraries(setup: Setup, settings: Settings, device: torch.device) -> None:
    role, side = setup.role, setup.side
    layer_kind = settings.model["transformer_impl"]
    if layer_kind != "local" and not (layers.HAVE_TE and device.type == "cuda"):
        raise UsageError(
            f"{role}.stack={side.stack} with transformer_impl={layer_kind} needs Transformer "
            f"Engine and a GPU. Install transformer-engine there, or use {role}.stack=invariant."
        )
    if side.stack == "invariant":
        return
    if side.layout.cp > 1 and layer_kind == "local" and not side.kernels:
        raise UsageError(
            f"Megatron's local attention has no context parallelism. Set {role}.layout.cp=1, or "
            "use Transformer Engine's layers or stack=invariant."
        )
    oldest = 3 if side.stack == "native" else 2 if role == "generation" else 0
    found = max(layers.FLASH_VERSIONS, default=0) if device.type == "cuda" else 0
    if found < oldest and not side.kernels:
        raise UsageError(
            f"{role}.stack={side.stack} needs FlashAttention {oldest} or later and a GPU. Install "
            f"it, or name ours: {role}.kernels.attention=harnesses.kernels:attention"
        )
