"""Transformers' own config of a model, which the engines build it from."""

from typing import Any

import torch

from certify.core.spec import ModelSpec
from certify.families import read_spec, with_floats
from certify.protocol import Model, UsageError
from harnesses.kernels import rope_table
from harnesses.limits.models import check_layers


def read_architecture(model: Model) -> Any:
    from transformers import AutoConfig

    check_layers(model)
    try:
        return AutoConfig.for_model(**with_floats(model.config))
    except Exception as error:  # Its validators raise errors with no common base.
        raise UsageError(f"The config.json of {model.name} is not valid: {error}") from None


def spec_of(architecture: Any) -> ModelSpec:
    """For a model that a job has built."""
    return read_spec("The model", vars(architecture) | {"model_type": architecture.model_type})


def rotary_table(architecture: Any, device: torch.device, layer: int | None = None) -> torch.Tensor:
    """The table for `kernels.rope`, over the model's whole context. Every engine uses this one.

    Layers with equal `Rope`s have equal tables. The default is the first layer with attention.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    spec = spec_of(architecture)
    block = spec.attention if layer is None else spec.attention_in(layer)
    assert block is not None
    rope, size = block.rope, block.rotated
    assert rope is not None
    if rope.kind == "default":
        # In double precision, since PyTorch's float32 `pow` differs between processors.
        powers = [rope.theta ** (-index / size) for index in range(0, size, 2)]
        frequencies, scale = torch.tensor(powers, dtype=torch.float32, device="cpu"), 1.0
    else:
        kind = "sliding_attention" if block.window else "full_attention"
        own = {"layer_type": kind} if kind in architecture.rope_parameters else {}
        with torch.device("cpu"):
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope.kind](architecture, **own)
    return rope_table(frequencies, spec.context, scale).to(device)
