"""Build a Transformers model and give it its weights."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from certify.core.spec import Names
from certify.protocol import Model, Progress, Stored, UsageError
from harnesses.models.architecture import read_architecture, spec_of
from harnesses.models.classes import architecture_of, model_class
from harnesses.models.weights import SCALES, Weights
from harnesses.models.whole import all_tensors
from harnesses.transformers import compat


def load_model(
    model: Model, dtype: torch.dtype, device: torch.device, progress: Progress, **options: Any
) -> Any:
    """A checkpoint goes through Transformers' own loader, as it does for its users."""
    if model.synthetic_seed is not None and model.spec.has_blocks:
        network, weights = empty_model(model, dtype, device, **options), Weights(model)
        for name, module in network.named_modules():
            fill(module, name, weights, device, recurse=False)
            progress(0)
        network.tie_weights()
        return network
    as_it_is = model.synthetic_seed is None and model.stored == Stored()
    network, found = model_class(model).from_pretrained(
        model.folder if as_it_is else None,
        state_dict=None if as_it_is else all_tensors(model),
        config=architecture_of(model),
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,  # Newer releases would fetch kernels from the hub.
        **options,
    )
    # Transformers would carry on with random values in their place.
    if bad := sorted({*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])}):
        raise UsageError(
            f"{len(bad)} tensors of {model.name} are missing or have the wrong shape, first "
            f"{bad[0]}. Use a complete checkpoint, with the config.json that belongs to it."
        )
    if scales := sorted(key for key in found["unexpected_keys"] if key.endswith(SCALES)):
        raise UsageError(
            f"{model.name} is stored in FP8, with {scales[0]}, but its config.json has no "
            "quantization_config. Use the config that belongs to the weights."
        )
    return network.to(device)


def empty_model(model: Model, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """A model whose parameters are still on the meta device."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(read_architecture(model), dtype=dtype, **options)
    compat.rebuild_buffers(network, device)
    return network


def fill(
    module: torch.nn.Module, path: str, weights: Weights, device: torch.device, recurse: bool = True
) -> None:
    state = {
        name: read_parameter(weights, f"{path}.{name}", parameter.shape, device).to(parameter.dtype)
        for name, parameter in module.named_parameters(recurse=recurse)
    }
    state |= {
        name: read_parameter(weights, f"{path}.{name}", buffer.shape, device).float()
        for name, buffer in module.named_buffers(recurse=recurse)
        if name.endswith("e_score_correction_bias")
    }
    if state:
        module.load_state_dict(state, strict=False, assign=True)


def read_parameter(
    weights: Weights, name: str, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    """Assemble a parameter, named as in memory, from the tensors of a checkpoint."""
    if weights.stores(name):
        return weights.load(name, shape, device)
    stored = checkpoint_parts(weights.model.spec.names, name, shape)
    parts = [weights.load(*part, device) for part in stored]
    return parts[0] if len(parts) == 1 else torch.cat(parts).view(*shape)


def checkpoint_views(network: Any) -> dict[str, torch.Tensor]:
    """Views of the model's own memory, under the names that a checkpoint gives them."""
    views: dict[str, torch.Tensor] = {}
    names = spec_of(network.config).names
    # Tied parameters come once, and buffers that a checkpoint lacks (RoPE's) not at all.
    tensors = {
        id(it): (name, it) for name, it in reversed(network.state_dict(keep_vars=True).items())
    }
    for name, tensor in tensors.values():
        parts = checkpoint_parts(names, name, tensor.shape)
        pieces = tensor.detach().view(len(parts), *parts[0][1])
        views |= {part: piece for (part, _), piece in zip(parts, pieces, strict=True)}
    return views


def checkpoint_parts(
    names: Names, name: str, shape: Sequence[int]
) -> list[tuple[str, Sequence[int]]]:
    """The names and shapes of the tensors that lie end to end in one parameter."""
    name = re.sub(r"^model\b", names.root, name).replace(".router.", f".{names.router}.")
    owner, _, leaf = names.stored(name).rpartition(".")
    if names.transposed_experts or not owner.endswith(".experts"):
        return [(names.stored(name), shape)]
    if names.stacked_experts:
        stack = names.stacked_experts[leaf == "down_proj"]
        return [(f"{owner.removesuffix('.experts')}.{stack}.weight", shape)]
    parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    experts, rows, columns = shape
    return [
        (names.stored(f"{owner}.{expert}.{part}.weight"), (rows // len(parts), columns))
        for expert in range(experts)
        for part in parts
    ]
