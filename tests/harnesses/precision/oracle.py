"""What Megatron's own parser makes of a precision file, while global FP8 is off."""

from types import SimpleNamespace

from megatron.core.extensions import transformer_engine as te
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe

from certify.inputs.model import resolve_model
from certify.precision.modules import linear_modules


def megatrons_assignment(config):
    recipe = load_quantization_recipe(config.precision.recipe)
    layers = linear_modules(resolve_model(config.model))
    ends = SimpleNamespace(
        first_last_layers_bf16=True,
        num_layers=len(layers),
        num_layers_at_start_in_bf16=config.precision.first_layers_bf16,
        num_layers_at_end_in_bf16=config.precision.last_layers_bf16,
    )
    found = {"generation": {}, "training": {}}
    for path in (path for layer in layers for path in layer):
        matched = get_quant_config_or_none(path, recipe)
        if matched is None or is_first_last_bf16_layer(ends, matched.match_input.layer_number):
            continue
        both = te.TEQuantizationParams.parse_from_config(matched)
        for role, training in ("generation", False), ("training", True):
            if te._get_should_context_be_quantized_params(both, training, False):
                rule = (not training and both.evaluation_recipe) or both.training_recipe
                found[role][path] = "mxfp8" if rule.fp8_param else "bf16"
    return found
