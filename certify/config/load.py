"""A config from a file and dotted overrides."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from certify.config.presets import presets
from certify.config.schema import ROLES, Config
from certify.config.validate import validate
from certify.config.wording import shown, suggestion
from certify.config.yamltree import MAX_DEPTH, Key, YamlReader, scalar
from certify.errors import UsageError
from certify.inputs.textfile import MIB, read_text

__all__ = ["load_config", "shipped_configs"]

MAX_BYTES = MIB


def load_config(config: str | None, overrides: Sequence[str] = ()) -> Config:
    """Read `config`, a file or a shipped config's name, and apply each `key=value` in turn."""
    tree, places = ({}, {}) if config is None else _read_file(_locate(config))
    for override in overrides:
        change, changed = _read_override(override)
        tree = _merge(tree, change)
        places |= changed
    result = validate(tree, places)
    _check_environment(result, places)
    return _with_weights(result, places)


def shipped_configs() -> dict[str, Path]:
    """The ready configs by name. A wheel has them in the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for path in sorted(folder.rglob("*.yaml"))
    }


def _locate(config: str) -> Path:
    path = os.path.expanduser(config)
    if os.path.exists(path) and not os.path.isdir(path):
        return Path(path)
    shipped = shipped_configs()
    name = config.removesuffix(".yaml").removeprefix("configs/")
    if name in shipped:
        return shipped[name]
    raise UsageError(
        f"The config {config!r} is neither a file nor a shipped config."
        f"{suggestion(name, shipped)} Name a YAML file or one of: {', '.join(shipped)}."
    )


def _read_file(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    reader = YamlReader(lambda line: f"{path}, line {line}", _is_variable)
    tree = reader.read(read_text(path, MAX_BYTES))
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path} holds {shown(tree)}, not a config. Write `key: value` lines.")
    return tree or {}, reader.places


def _read_override(override: str) -> tuple[dict[str, Any], dict[Key, str]]:
    place = f"Override {shown(override)}"
    dotted, equals, text = override.partition("=")
    # Hydra's users write +key=value for a key that the file lacks.
    key = tuple(dotted.strip().lstrip("+").split("."))
    if not equals or not all(key) or len(key) > MAX_DEPTH:
        raise UsageError(f"{place} is not key=value. Write it like sampling.temperature=0.7.")
    reader = YamlReader(lambda line: place, _is_variable)
    text = text.strip()
    # Only brackets and quotes ask for YAML, so that a path may hold `: ` or ` #`.
    if text.startswith(("{", "[", '"', "'")):
        value = reader.read(text, key)
    else:
        value = text if _is_variable(key) else scalar(text)
    for name in reversed(key):
        value = {name: value}
    return value, {key[: end + 1]: place for end in range(len(key))} | reader.places


def _is_variable(key: Key) -> bool:
    """Environment variables are text, and reach the engine as they were written."""
    return len(key) == 4 and key[1:3] == ("options", "env")


def _merge(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {name: _merge(base.get(name), value) for name, value in change.items()}


def _check_environment(config: Config, places: dict[Key, str]) -> None:
    for role in ROLES:
        env = config.side(role).options.get("env", {})
        if not isinstance(env, dict) or not all(
            name and "=" not in name and isinstance(value, str) and "\0" not in name + value
            for name, value in env.items()
        ):
            raise UsageError(
                f"{places[role, 'options', 'env']}: {role}.options.env={shown(env)} is not valid. "
                "Use a map of variables, such as {NAME: value}."
            )


def _with_weights(config: Config, places: dict[Key, str]) -> Config:
    model = config.model
    is_preset = model.name in presets()
    if is_preset and model.weights == "checkpoint":
        raise UsageError(
            f"{places['model', 'weights']}: model.weights=checkpoint, but the preset {model.name} "
            "has no checkpoint. Use model.weights=synthetic, or name a hub model or a folder."
        )
    weights = model.weights or ("synthetic" if is_preset else "checkpoint")
    return config.model_copy(update={"model": model.model_copy(update={"weights": weights})})
