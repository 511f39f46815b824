"""Checkpoints from the Hugging Face hub. A complete cache is used without the network."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    errors,
    hf_hub_download,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)

from certify.core import checkpoint
from certify.core.checkpoint import CONFIG, GENERATION_CONFIG, weight_files
from certify.core.errors import UsageError
from certify.core.jsontext import read_object
from certify.core.wording import suggestion
from certify.families import presets

TIMEOUT_SECONDS = 10

_DESCRIPTION = [CONFIG, *checkpoint.TOKENIZER_FILES]


def cached_folder(name: str) -> Path | None:
    """The snapshot folder, if the cache has the model's config. This uses no network."""
    try:
        file = try_to_load_from_cache(name, CONFIG)
    except errors.HFValidationError:
        raise _unknown(name, "it is not a valid hub name") from None
    return Path(file).parent if isinstance(file, str) else None


def fetch_description(name: str) -> Path:
    """The snapshot folder, with the config, the tokenizer and the chat template in it."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=_DESCRIPTION, local_files_only=True))
        if (folder / CONFIG).is_file() and checkpoint.has_tokenizer(folder):
            return folder
    except errors.HFValidationError:
        raise _unknown(name, "it is not a valid hub name") from None
    except errors.LocalEntryNotFoundError:
        pass
    return _download(name, _DESCRIPTION, "config or tokenizer")


def fetch_weights(name: str, folder: Path) -> None:
    """Add the weights of the same revision to a snapshot folder."""
    if not all(path.is_file() for path in weight_files(folder)):
        _download(name, [checkpoint.INDEX], "weights", folder.name)
        _download(name, [path.name for path in weight_files(folder)], "weights", folder.name)


def fetch_code(name: str, folder: Path) -> None:
    """Add the Python files of the same revision to a snapshot folder that has none."""
    if not any(folder.glob("*.py")) and "auto_map" in read_object(folder / CONFIG):
        _download(name, ["*.py"], "code", folder.name)


def knows_generation_config(name: str, folder: Path) -> bool:
    """Whether the cache has that file, or a record that the model has none."""
    return try_to_load_from_cache(name, GENERATION_CONFIG, revision=folder.name) is not None


def fetch_generation_config(name: str, folder: Path) -> None:
    """Add it to a snapshot folder, if the hub answers. Either answer is cached."""
    if not knows_generation_config(name, folder):
        with suppress(Exception):  # As in `_download`.
            model_info(name, timeout=TIMEOUT_SECONDS)
            hf_hub_download(name, GENERATION_CONFIG, revision=folder.name)


def _download(name: str, files: list[str], what: str, revision: str | None = None) -> Path:
    try:
        # Alone, snapshot_download waits for minutes behind a firewall, and then returns
        # whatever part of the model is cached.
        model_info(name, timeout=TIMEOUT_SECONDS)
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        raise UsageError(
            f"model.name={name} is gated. Accept its terms on the hub, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise _unknown(name, "the hub has no such model (a private one needs HF_TOKEN)") from None
    except Exception as error:  # The HTTP client, Xet and the disk share no other base class.
        offline = isinstance(error, errors.OfflineModeIsEnabled)
        cause = "HF_HUB_OFFLINE is set" if offline else str(error).partition("\n")[0]
        raise UsageError(
            f"model.name={name} is not a preset or a folder, the hub cache lacks its {what}, and "
            f"the download failed ({cause or type(error).__name__}).{suggestion(name, presets())} "
            f"Check the name, or run `hf download {name}` where there is a network."
        ) from None


def _unknown(name: str, reason: str) -> UsageError:
    return UsageError(
        f"model.name={name} is not a preset or a folder, and {reason}."
        f"{suggestion(name, presets())} The presets are: {', '.join(presets())}."
    )
