"""Build a Transformers model and give it its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from certify.protocol import Model, Progress, UsageError
from harnesses.models.architecture import read_architecture
from harnesses.models.weights import Weights
from harnesses.transformers import compat


def load_model(
    model: Model, dtype: torch.dtype, device: torch.device, progress: Progress, **options: Any
) -> Any:
    """A checkpoint goes through Transformers' own loader, as it does for its users."""
    if model.synthetic_seed is not None:
        network, weights = empty_model(model, dtype, device, **options), Weights(model)
        for name, module in network.named_modules():
            fill(module, name, weights, device, recurse=False)
            progress(0)
        network.tie_weights()
        return network
    network, found = AutoModelForCausalLM.from_pretrained(
        model.folder,
        config=read_architecture(model),
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # Transformers would carry on with random values in their place.
    if bad := sorted({*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])}):
        raise UsageError(
            f"{len(bad)} tensors of {model.name} are missing or have the wrong shape, first "
            f"{bad[0]}. Use a complete checkpoint, with the config.json that belongs to it."
        )
    return network.to(device)


def empty_model(model: Model, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """A model whose parameters are still on the meta device."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(read_architecture(model), dtype=dtype, **options)
    compat.rebuild_rotary(network, device)
    return network


def fill(
    module: torch.nn.Module, path: str, weights: Weights, device: torch.device, recurse: bool = True
) -> None:
    state = {
        name: read_parameter(weights, f"{path}.{name}", parameter.shape, device).to(parameter.dtype)
        for name, parameter in module.named_parameters(recurse=recurse)
    }
    if state:
        module.load_state_dict(state, strict=False, assign=True)


def read_parameter(
    weights: Weights, name: str, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    """Assemble a parameter, named as in memory, from the tensors of a checkpoint."""
    if weights.stores(name):
        return weights.load(name, shape, device)
    for in_memory, stored in compat.GRANITE_NAMES.items():
        name = name.replace(in_memory, stored)
    owner, _, leaf = name.rpartition(".")
    if not owner.endswith(".experts"):
        return weights.load(name, shape, device)
    parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    experts, rows, columns = shape
    pieces = [
        weights.load(f"{owner}.{expert}.{part}.weight", (rows // len(parts), columns), device)
        for expert in range(experts)
        for part in parts
    ]
    return torch.cat(pieces).view(*shape)
