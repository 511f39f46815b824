"""Sampling that nobody asked for: what an engine's job takes from generation_config.json."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from certify.core.checkpoint import CONFIG, GENERATION_CONFIG
from certify.core.errors import UsageError
from certify.core.jsontext import read_object
from certify.core.limits import engine_limits, limits_of
from certify.core.schema import Config
from certify.core.wording import shown
from certify.inputs.model import knows_generation_config
from certify.protocol import Model

SOURCE, NO_FILE = "generation_config", "vllm"  # An option: auto, that value, or a folder.
OVERRIDE = "override_generation_config"


@dataclass(frozen=True)
class Default:
    """A value that the job's requests get unless they set their own, and that a run lacks."""

    name: str
    value: Any
    neutral: Any
    file: Path | None  # None is the option `override_generation_config`.
    harmless: bool  # Every RL job sets it in each request, and no option asks for it.


def unasked(config: Config, model: Model | None) -> Iterator[Default]:
    if not (neutral := _neutral(config)):
        return
    asked = config.sampling.model_dump(include={"temperature", "top_p", "top_k"})
    overrides, file = _overrides(config, neutral | asked), _file(config, model)
    written = read_object(file) if file else {}
    for name, ours in (neutral | asked).items():
        value = (written | overrides).get(name)
        if name == "top_k" and value in (0, -1) and ours is None:
            continue
        if value not in (None, [], {}, ours):
            harmless = name in asked and name not in overrides and _source(config) == "auto"
            yield Default(name, value, ours, None if name in overrides else file, harmless)


def problem(config: Config, default: Default) -> str:
    found, engine = f"{default.name}={shown(default.value)}", config.generation.engine
    where = default.file or f"generation.options.{OVERRIDE}"
    if default.name in _neutral(config):
        return (
            f"{where} has {found}. A job on {engine} samples with it, unless each request turns it "
            "off. Neither the trainer nor a run applies it."
        )
    return (
        f"{where} has {found}, but sampling.{default.name} is {shown(default.neutral)}. A request "
        "that leaves it out gets the former."
    )


def fix(config: Config, default: Default, key: Callable[[str], str] = str) -> str:
    """`key` spells a config's key as the user's file does."""
    if default.harmless:
        return f"Set {default.name} in each of the job's requests."
    if default.file is None:
        return f"Remove {default.name} there, and in the job."
    if (limits := limits_of(config.generation.harness)) and limits.opt_out:
        return limits.opt_out.format(key=key(f"generation.options.{SOURCE}"))
    neutral, option = f"{default.name}={shown(default.neutral)}", f"generation.options.{OVERRIDE}"
    return f"Pass {neutral} to generate() in the job, and set {key(option)}.{neutral}."


def is_unread(config: Config, model: Model, fetch: bool = False) -> bool:
    """Whether the job would read a file of which the hub's cache knows nothing."""
    reads = bool(_neutral(config)) and _source(config) == "auto"
    return reads and not knows_generation_config(model, fetch)


def check_sampling(config: Config, model: Model) -> list[str]:
    """Refuse what the job would apply and a run would not. Return notes for the report."""
    unread = is_unread(config, model, fetch=True)
    defaults = list(unasked(config, model))
    if harmful := [it for it in defaults if not it.harmless]:
        raise UsageError(" ".join(f"{problem(config, it)} {fix(config, it)}" for it in harmful))
    if unread:
        return [f"{GENERATION_CONFIG} was not read: the hub's cache lacks it, and no hub answered"]
    if listed := ", ".join(f"{it.name}={shown(it.value)}" for it in defaults):
        return [f"the config's sampling stands in for the model's own {listed}"]
    return []


def _neutral(config: Config) -> dict[str, Any]:
    """An engine from elsewhere is taken to read the file if it is given either option."""
    if limits := limits_of(config.generation.harness):
        return limits.neutral
    every = (
        engine_limits().values() if config.generation.options.keys() & {SOURCE, OVERRIDE} else ()
    )
    return {name: value for it in every for name, value in it.neutral.items()}


def _source(config: Config) -> str:
    return str(config.generation.options.get(SOURCE) or "auto")


def _file(config: Config, model: Model | None) -> Path | None:
    """Without that file, both engines look for the same keys in config.json."""
    if (source := _source(config)) == NO_FILE:
        return None
    folder = (model and model.folder) if source == "auto" else Path(source)
    files = [folder / GENERATION_CONFIG, folder / CONFIG] if folder else []
    file = next(filter(os.path.isfile, files), None)
    if file is None and source != "auto":
        raise UsageError(
            f"generation.options.{SOURCE}={source} is no folder with a {GENERATION_CONFIG}. "
            "Name one, or use auto or vllm."
        )
    return file


def _overrides(config: Config, known: dict[str, Any]) -> dict[str, Any]:
    given, key = config.generation.options.get(OVERRIDE), f"generation.options.{OVERRIDE}"
    if not isinstance(given, dict | None):
        raise UsageError(f"{key}={shown(given)} is not valid. Use a map, such as {{min_p: 0}}.")
    if unknown := sorted((given or {}).keys() - known.keys()):
        raise UsageError(f"{key}.{unknown[0]} would be ignored by a run. Remove it.")
    return given or {}
