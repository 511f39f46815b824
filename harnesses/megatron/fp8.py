"""A precision file under `native` and `stock`, where Megatron quantises with its own kernels."""

from dataclasses import replace
from typing import Any

import torch

from certify.protocol import Fp8, Setup, UsageError
from harnesses.megatron.compat import fp8
from harnesses.megatron.shards import Placed, Placement
from harnesses.precision.modules import module_path
from harnesses.precision.storage import placeholder

NOTE = (
    "Megatron got the precision file's matchers with FP8 on for the whole model, which its experts "
    "and its BF16 first and last layers need"
)


def asked(setup: Setup) -> Fp8 | None:
    return None if setup.side.stack == "invariant" else setup.model.fp8.get(setup.role)


def model_settings(setup: Setup) -> dict[str, Any]:
    """Matchers follow the model-wide setting, which Megatron turns off in the boundary layers."""
    if (plan := asked(setup)) is None:
        return {}
    precision, quantised = setup.config.precision, {"fp8_quantization_recipe": plan.format}
    recipes = {
        None: {},
        "bf16": quantised,
        plan.format: quantised | {"inherit_model_init_context": True},
    }
    configs = {
        str(stores): {
            "transformer_engine_config_type": "TEQuantizationParams",
            "training_recipe": recipe,
        }
        for stores, recipe in recipes.items()
    }
    matchers = {
        str(order): {"enabled": True, "type": "glob", "pattern": pattern, "config": str(stores)}
        for order, (pattern, stores) in enumerate([*plan.matchers, ("*", None)])
    }
    return {
        "fp8": "e4m3",
        "fp8_recipe": plan.format,
        # Megatron's invariant mode demands it with MXFP8. It stores only what a matcher asks for.
        "fp8_param": plan.stored or plan.format == "mxfp8",
        "first_last_layers_bf16": bool(precision.first_layers_bf16 or precision.last_layers_bf16),
        "num_layers_at_start_in_bf16": precision.first_layers_bf16,
        "num_layers_at_end_in_bf16": precision.last_layers_bf16,
        "quant_recipe": {"configs": configs, "matchers": matchers},
    }


def update_settings(setup: Setup) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the data-parallel wrapper and the optimizer, which alone can update FP8 storage."""
    if (plan := asked(setup)) is None or not plan.stored:
        return {}, {}
    both = {
        "use_distributed_optimizer": True,
        "reuse_grad_buf_for_mxfp8_param_ag": plan.format == "mxfp8",
    }
    return both | {"fp8_param_gather": True}, both | {"fp8_recipe": plan.format}


def check_settings(setup: Setup, settings: dict[str, Any]) -> None:
    if (plan := asked(setup)) is None:
        return
    role, layers = setup.role, settings["transformer_impl"]
    remedy = f"{role}.options.transformer_impl=transformer_engine"
    if layers == "local":
        raise UsageError(
            f"precision.recipe under {role}.stack={setup.side.stack} needs Transformer Engine's "
            f"layers. Install it, and use {remedy}."
        )
    if layers == "inference_optimized" and set(plan.modules.values()) != {"mxfp8"}:
        raise UsageError(
            "Megatron's inference_optimized layers quantise only weights that are stored in MXFP8, "
            f"and would run the rest of precision.recipe in BF16. Give {role} an MXFP8 recipe "
            f"with fp8_param: true, or use {remedy}."
        )
    if settings.get("reuse_grad_buf_for_mxfp8_param_ag") and settings.get("overlap_param_gather"):
        raise UsageError(
            "training.options.overlap_param_gather is not supported with weights that Megatron "
            "stores in MXFP8. Remove it, or remove fp8_param from training_recipe."
        )


def by_storage(network: Any, placed: dict[str, Placed]) -> dict[str, Placed]:
    """The placements, of which those in FP8 storage are now read and written through it."""
    held = {
        id(weight): fp8.Fp8Weight(module, name)
        for module in network.modules()
        for name, weight in module.named_parameters(recurse=False)
        if fp8.stored_format(weight)
    }

    def through_storage(placement: Placed) -> Placed:
        if (weight := held.get(id(placement.parameters[0]))) is None:
            return placement
        assert isinstance(placement, Placement)  # No recipe covers stacked experts.
        like = torch.empty((), dtype=torch.bfloat16, device=placement.parameter.device)
        return replace(
            placement, parameter=placeholder(like, placement.parameter.shape), fp8=weight
        )

    return {name: through_storage(placement) for name, placement in placed.items()}


def read_back(network: Any) -> dict[str, tuple[str, str | None]]:
    return {
        path: fp8.formats(module)
        for layer in network.decoder.layers
        for name, module in layer.named_modules()
        if hasattr(module, "te_quant_params")
        and (path := module_path(f"layers.{layer.layer_number - 1}.{name}.weight"))
    }
