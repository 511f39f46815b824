"""Finds the model that a config names, and digests its files."""

import copy
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from certify.core import checkpoint
from certify.core.errors import UsageError
from certify.core.jsontext import json_digest, read_object
from certify.core.schema import ModelChoice
from certify.core.textfile import opened
from certify.core.wording import shown, suggestion
from certify.families import presets
from certify.families.unknown import LAYERS
from certify.inputs.stored import unwrap
from certify.protocol import Model

# Raise these when the same seed gives other weights, or the same text other byte tokens.
SYNTHETIC_WEIGHTS_VERSION = 2
BYTE_TOKENS_VERSION = 1

_ONE_ENTRY_A_LAYER = (
    "hybrid_override_pattern",
    "layer_types",
    "layers_block_type",
    "mlp_layer_types",
    "no_rope_layers",
)


def resolve_model(choice: ModelChoice) -> Model:
    """Take `choice.name` as a preset, else as a folder, else as a hub name."""
    name = choice.name
    if name in presets():
        return Model(name, _cut(copy.deepcopy(presets()[name]), choice), None, choice.seed)
    local = _local_folder(name)
    folder = local or _hub().fetch_description(name)
    model = _read_model(folder, choice)
    if local is None and model.trusted:
        _hub().fetch_code(name, folder)
    if choice.weights == "synthetic":
        return model
    if local is None:
        _hub().fetch_weights(name, folder)
    checkpoint.check_weights(folder)
    return model


def known_model(choice: ModelChoice) -> Model | None:
    """The model as far as this machine has it, with no network. Its weights are not looked at."""
    name = choice.name
    if name in presets():
        return resolve_model(choice)
    if (folder := _local_folder(name) or _hub().cached_folder(name)) is None:
        return None
    return _read_model(folder, choice)


def is_from_hub(model: Model) -> bool:
    return model.folder is not None and _local_folder(model.name) is None


def knows_generation_config(model: Model, fetch: bool = False) -> bool:
    """Whether the folder has that file, or the model is known to have none."""
    if not is_from_hub(model):
        return True
    if fetch:
        _hub().fetch_generation_config(model.name, model.folder)
    return _hub().knows_generation_config(model.name, model.folder)


def weights_digest(model: Model) -> str:
    """SHA-256 over the config, the weights and any code. Where the files lie does not matter."""
    content: dict[str, Any] = {"config": model.config}
    if model.trusted and model.folder:
        content["code"] = _file_digests(sorted(model.folder.glob("*.py")))
    if model.synthetic_seed is not None:
        synthetic = {"seed": model.synthetic_seed, "version": SYNTHETIC_WEIGHTS_VERSION}
        return json_digest(content | {"synthetic": synthetic})
    assert model.folder is not None
    if model.stored.fp8_block:
        content["fp8_block"] = model.stored.fp8_block
    return json_digest(content | {"files": _file_digests(checkpoint.weight_files(model.folder))})


def tokenizer_digest(model: Model) -> str:
    """SHA-256 over the tokenizer's and the chat template's files."""
    if model.folder is None or not checkpoint.has_tokenizer(model.folder):
        return json_digest({"byte_tokens": BYTE_TOKENS_VERSION})
    paths = [model.folder / name for name in checkpoint.TOKENIZER_FILES]
    return json_digest({"files": _file_digests([path for path in paths if path.is_file()])})


def _hub() -> ModuleType:
    """The hub's client is slow to import, and a preset or a folder does without it."""
    from certify.inputs import hub

    return hub


def _local_folder(name: str) -> Path | None:
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise UsageError(f"model.name={name} is a file. Name the folder that holds config.json.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UsageError(f"model.name={name}: the folder {path} does not exist. Check the path.")
    # A hub name has an owner, but for a few old ones. A mistyped preset needs no network.
    if "/" not in name and (hint := suggestion(name, presets())):
        raise UsageError(
            f"model.name={name} is not a preset or a folder.{hint} The presets are: "
            f"{', '.join(presets())}. For a hub model, write owner/name."
        )
    return None


def _read_model(folder: Path, choice: ModelChoice) -> Model:
    path = folder / checkpoint.CONFIG
    if not os.path.isfile(path):
        raise UsageError(
            f"{folder} has no config.json. Set model.name to a Hugging Face checkpoint, "
            "as `save_pretrained` writes it."
        )
    config, stored = unwrap(read_object(path), path, choice.weights == "synthetic")
    if not isinstance(config.get("model_type"), str):
        raise UsageError(f"{path} has no model_type. Use a Hugging Face model's config.json.")
    seed, trusted = choice.seed if choice.weights == "synthetic" else None, choice.trust_remote_code
    return Model(choice.name, _cut(config, choice), folder, seed, stored=stored, trusted=trusted)


def _cut(config: dict[str, Any], choice: ModelChoice) -> dict[str, Any]:
    """Keep the first `choice.layers` layers."""
    count = next((key for key in LAYERS if key in config), LAYERS[0])
    layers, total = choice.layers, config.get(count)
    if layers is None:
        return config
    if not isinstance(total, int):
        raise UsageError(
            f"model.layers={layers}, but {count} is {shown(total)} in the config.json "
            f"of {choice.name}. Use model.layers=null."
        )
    if layers > total:
        raise UsageError(
            f"model.layers={layers}, but {choice.name} has {total} layers. Use 1 to {total}."
        )
    cut = config | {count: layers}
    for key in _ONE_ENTRY_A_LAYER:
        if isinstance(config.get(key), list | str):
            cut[key] = config[key][:layers]
    if isinstance(config.get("mlp_only_layers"), list):
        cut["mlp_only_layers"] = [i for i in config["mlp_only_layers"] if i in range(layers)]
    return cut


def _file_digests(paths: Sequence[Path]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip((path.name for path in paths), pool.map(_file_digest, paths), strict=True))


def _file_digest(path: Path) -> str:
    with opened(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
