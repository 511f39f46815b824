"""The files of a Hugging Face checkpoint."""

import json
from pathlib import Path

from certify.core.errors import UsageError
from certify.core.jsontext import read_object
from certify.core.textfile import opened
from certify.core.wording import shown

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def has_tokenizer(folder: Path | None) -> bool:
    """Whether there is a vocabulary. A model without one takes bytes as tokens."""
    return folder is not None and any((folder / name).is_file() for name in VOCABULARIES)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that should hold the weights, whether or not they exist."""
    # Transformers prefers the single file too, when an index lies beside it.
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [folder / WEIGHTS]
    shards = read_object(folder / INDEX).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise UsageError(f"{folder / INDEX} has no weight_map. Copy or download it again.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise UsageError(
                f"{folder / INDEX} names the shard {shown(name)}. Shards must lie beside it."
            )
    return [folder / name for name in sorted(set(shards.values()))]


def check_weights(folder: Path) -> None:
    """Refuse missing or damaged weights, reading only their headers."""
    files = weight_files(folder)
    missing = [path.name for path in files if not path.is_file()]
    if missing == [WEIGHTS]:
        raise UsageError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Save the weights as safetensors "
            "(.bin and .pt files are not read), or set model.weights=synthetic."
        )
    if missing:
        raise UsageError(
            f"{folder} lacks {len(missing)} of the {len(files)} shards that its index names, "
            f"first {missing[0]}. Copy or download the checkpoint again."
        )
    for path in files:
        expected, size = _declared_size(path), path.stat().st_size
        if size != expected:
            raise UsageError(
                f"{path} is {'truncated' if size < expected else 'damaged'}: it has {size:,} bytes "
                f"and its header says {expected:,}. Delete it, and copy or download it again."
            )


def _declared_size(path: Path) -> int:
    with opened(path) as file:
        start = file.read(8)
        if start == b"version ":
            raise UsageError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        length = int.from_bytes(start, "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    try:
        tensors = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        return 8 + length + max(int(tensor["data_offsets"][1]) for tensor in tensors)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"{path} is truncated or not safetensors: its header cannot be read. "
            "Delete it, and copy or download it again."
        ) from None
