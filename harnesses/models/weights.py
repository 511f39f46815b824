"""A model's tensors, one at a time, under the names that its checkpoint has on the hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from certify.protocol import Model, UsageError
from harnesses.models.synthetic import synthetic_tensor


class Weights:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._files: dict[str, Any] = {}
        if model.synthetic_seed is None:
            assert model.folder is not None
            for path in _shards(model.folder):
                file = safe_open(path, "pt")
                self._files |= dict.fromkeys(file.keys(), file)

    def stores(self, name: str) -> bool:
        """Whether a checkpoint holds a tensor of this very name."""
        return name in self._files

    def load(self, name: str, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return the tensor in the dtype that it is stored in."""
        tied = self.model.config.get("tie_word_embeddings") and not self.stores(name)
        if name == "lm_head.weight" and tied:
            name = "model.embed_tokens.weight"
        if self.model.synthetic_seed is not None:
            return synthetic_tensor(self.model.synthetic_seed, name, shape, device)
        if not self.stores(name):
            raise UsageError(f"{self.model.name} has no tensor {name}. Is it complete?")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != tuple(shape):
            raise UsageError(
                f"{name} of {self.model.name} has the shape {list(tensor.shape)}, but "
                f"config.json implies {list(shape)}. Use the config that belongs to the weights."
            )
        return tensor.to(device)


def _shards(folder: Path) -> list[Path]:
    """The files that Transformers would read: a single file wins over an index."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]
