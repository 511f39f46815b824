"""Transformers' config and class for any model, whether or not its family is known."""

from typing import Any

import torch

from certify.core.spec import ModelSpec
from certify.families import read_spec, with_floats
from certify.protocol import Model, UsageError
from harnesses.models.architecture import read_architecture

SIZES = "num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings"
GENERATIVE = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def architecture_of(model: Model) -> Any:
    """An unknown family's has no dropout."""
    if model.spec.has_blocks:
        return read_architecture(model)
    architecture = _as_written(model)
    for key in _dropouts(architecture):
        setattr(architecture, key, 0.0)
    return architecture


def dropouts(model: Model) -> list[str]:
    """The keys that `architecture_of` sets to 0."""
    return [] if model.spec.has_blocks else _dropouts(_as_written(model))


def sized_spec(model: Model) -> ModelSpec:
    """With the sizes that an unknown family's config.json leaves to its class."""
    if model.spec.has_blocks:
        return model.spec
    architecture = _as_written(model)
    sizes = {key: size for key in SIZES if (size := getattr(architecture, key, None))}
    return read_spec(model.name, model.config | sizes, model.runs_own_code)


def model_class(model: Model) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if model.runs_own_code:
        return _own_class(model, "AutoModelForCausalLM")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(architecture_of(model))]


def decoder_layers(network: torch.nn.Module) -> torch.nn.ModuleList:
    """The list of modules that holds the most parameters."""
    lists = (it for it in network.modules() if isinstance(it, torch.nn.ModuleList))
    return max(lists, key=lambda layers: sum(it.numel() for it in layers.parameters()))


def _as_written(model: Model) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, __version__

    kind = model.config["model_type"]
    if model.runs_own_code and "AutoConfig" in model.config["auto_map"]:
        reader = _own_class(model, "AutoConfig")
    elif kind in CONFIG_MAPPING:
        reader = CONFIG_MAPPING[kind]
    else:
        remedy = "Install a release that has it."
        if "auto_map" in model.config and not model.trusted:
            remedy = "To run the checkpoint's own code, set model.trust_remote_code=true."
        raise UsageError(
            f"{model.name} has model_type {kind!r}, which Transformers {__version__} lacks. "
            + remedy
        )
    try:
        architecture = reader(**with_floats(model.config))
    except Exception as error:  # Its validators raise errors with no common base.
        raise UsageError(f"The config.json of {model.name} is not valid: {error}") from None
    named = architecture.architectures or GENERATIVE
    causal = reader in MODEL_FOR_CAUSAL_LM_MAPPING and any(it.endswith(GENERATIVE) for it in named)
    if architecture.is_encoder_decoder or not (causal or model.runs_own_code):
        raise UsageError(
            f"{model.name} has model_type {kind!r}, which Transformers does not load from it as a "
            "causal language model. Set model.name to one."
        )
    return architecture


def _dropouts(architecture: Any) -> list[str]:
    return sorted(
        key
        for key, value in vars(architecture).items()
        if "drop" in key and isinstance(value, float) and 0 < value < 1
    )


def _own_class(model: Model, role: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    reference = model.config["auto_map"][role]
    try:
        return get_class_from_dynamic_module(reference, str(model.folder))
    except Exception as error:  # It runs the checkpoint's code, which may raise anything.
        raise UsageError(f"{reference} of {model.name} does not load: {error}") from None
