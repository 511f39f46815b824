"""Give a harness's model the LoRA adapters of its config, through PEFT."""

from typing import Any

import torch

from certify.protocol import Setup, UsageError
from harnesses.models.synthetic import synthetic_tensor
from harnesses.transformers.tensors import fill_shard


def add(network: Any, setup: Setup) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    lora = setup.config.lora
    assert lora is not None
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
    try:
        inject_adapter_in_model(config, network)
    except ValueError as error:
        raise UsageError(f"PEFT refuses lora.targets={lora.targets}: {error}") from None


def initialise(network: Any, setup: Setup, device: torch.device) -> None:
    """As in PEFT, B starts at zero. A is synthetic, so that every layout has the same."""
    for name, parameter in network.named_parameters():
        if ".lora_" in name:
            values = synthetic_tensor(setup.config.model.seed, name, parameter.shape, device)
            fill_shard(parameter, values if ".lora_A." in name else torch.zeros_like(values))
