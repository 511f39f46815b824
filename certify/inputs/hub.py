"""Checkpoints from the Hugging Face hub. A complete cache is used without the network."""

from pathlib import Path

from huggingface_hub import errors, snapshot_download

from certify.config.presets import presets
from certify.config.wording import suggestion
from certify.errors import UsageError
from certify.inputs.checkpoint import CONFIG, INDEX, TOKENIZER_FILES, has_tokenizer, weight_files

_DESCRIPTION = [CONFIG, "generation_config.json", *TOKENIZER_FILES]


def fetch_description(name: str) -> Path:
    """The snapshot folder, with the config, the tokenizer and the chat template in it."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=_DESCRIPTION, local_files_only=True))
    except errors.HFValidationError:
        raise _unknown(name, "it is not a valid hub name") from None
    except errors.LocalEntryNotFoundError:
        return _download(name, _DESCRIPTION)
    if (folder / CONFIG).is_file() and has_tokenizer(folder):
        return folder
    return _download(name, _DESCRIPTION)


def fetch_weights(name: str, folder: Path) -> None:
    """Add the weights of the same revision to a snapshot folder."""
    if all(path.is_file() for path in weight_files(folder)):
        return
    _download(name, [INDEX], revision=folder.name)
    _download(name, [path.name for path in weight_files(folder)], revision=folder.name)


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.RepositoryNotFoundError:
        raise _unknown(name, "the hub has no such model") from None
    except OSError as error:
        raise _unknown(name, f"it cannot be downloaded ({error})") from None


def _unknown(name: str, reason: str) -> UsageError:
    return UsageError(
        f"model.name={name} is not a preset or a folder, and {reason}."
        f"{suggestion(name, presets())} The presets are: {', '.join(presets())}."
    )
