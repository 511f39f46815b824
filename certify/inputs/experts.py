"""Whether a model has experts, as far as that can be told with no network."""

import os
import re
from contextlib import suppress
from pathlib import Path

from certify.core.errors import UsageError
from certify.core.jsontext import read_object
from certify.core.schema import ROLES, Config, ModelChoice
from certify.core.spec import ModelSpec
from certify.families import likely_spec, presets
from certify.inputs.model import known_model

COUNTS = ("num_experts_per_tok", "num_experts", "num_local_experts")
SPARSE_NAME = re.compile(r"moe|mixtral|gpt-oss|b-?a[0-9.]+[bm]\b", re.IGNORECASE)


def described(name: str) -> dict | None:
    """The config.json of a preset or a folder."""
    path = Path(os.path.expanduser(name), "config.json")
    return presets().get(name) or (read_object(path) if os.path.isfile(path) else None)


def _seen(name: str) -> dict | None:
    """The same, or what the hub's cache has."""
    with suppress(UsageError):  # That is reported as a refusal.
        if model := known_model(ModelChoice(name=name)):
            return model.config
    return None


def has_experts(config: Config) -> bool:
    """A model that this machine lacks is judged by its name and its layouts."""
    if (description := _seen(config.model.name)) is not None:
        return any(map(description.get, COUNTS))
    spread = any(config.side(role).layout.ep > 1 for role in ROLES)
    return spread or bool(SPARSE_NAME.search(config.model.name))


def probable_spec(config: Config) -> ModelSpec | None:
    """The model's own, or else that of a model like it."""
    with suppress(UsageError):
        if model := known_model(ModelChoice(name=config.model.name)):
            return model.spec if model.spec.has_blocks else None
    return likely_spec(config.model.name)
