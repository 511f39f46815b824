import json

import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def write_checkpoint():
    """Writes a checkpoint of two shards, with extra config keys."""

    def write(folder, **config):
        folder.mkdir(parents=True, exist_ok=True)
        config = {"model_type": "llama", "num_hidden_layers": 4} | config
        shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text("{}")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        for tensor, name in shards.items():
            save_file({tensor: np.ones(64, np.float32)}, folder / name, {"format": "pt"})
        return folder

    return write
