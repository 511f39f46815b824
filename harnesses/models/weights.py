"""A model's tensors, one at a time, under the names that its checkpoint has on the hub."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open

from certify.protocol import Model, UsageError
from harnesses.models.synthetic import synthetic_tensor


class Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._files: dict[str, Any] = {}
        for path in model.weight_files:
            file = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)

    def stores(self, name: str) -> bool:
        """Whether a checkpoint holds a tensor of this very name."""
        return name in self._files

    def load(self, name: str, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return the tensor in the dtype that it is stored in."""
        spec = self.model.spec
        if name == "lm_head.weight" and spec.tied and not self.stores(name):
            name = "model.embed_tokens.weight"
        if self.model.synthetic_seed is not None:
            return synthetic_tensor(self.model.synthetic_seed, name, shape, device)
        renamed = name.replace(f"{spec.names.root}.", "model.")
        if not self.stores(name) and self.stores(renamed):
            name = renamed  # It was saved under Transformers' names.
        if not self.stores(name):
            raise UsageError(f"{self.model.name} has no tensor {name}. Is it complete?")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != tuple(shape):
            raise UsageError(
                f"{name} of {self.model.name} has the shape {list(tensor.shape)}, but "
                f"config.json implies {list(shape)}. Use the config that belongs to the weights."
            )
        return tensor.to(device)
