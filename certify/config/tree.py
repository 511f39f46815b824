"""Files and overrides as nested maps, with the place where each key was written."""

from pathlib import Path
from typing import Any

from certify.config.yamltree import MAX_DEPTH, Places, read_yaml, scalar
from certify.core.errors import UsageError
from certify.core.maps import Key, nested
from certify.core.schema import Config, Grpo
from certify.core.textfile import MIB, read_text
from certify.core.wording import shown

Tree = dict[str, Any]


def read_file(path: Path) -> tuple[Tree, Places]:
    tree, places = read_yaml(read_text(path, MIB), lambda n: f"{path}, line {n}", _is_variable)
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path} holds {shown(tree)}, not a config. Write `key: value` lines.")
    return tree or {}, places


def override_key(override: str) -> Key:
    # Hydra's users write +key=value for a key that the file lacks, and ~key to remove one.
    return tuple(override.partition("=")[0].strip().lstrip("+~").split("."))


def is_ours(key: Key) -> bool:
    """Whether it is a config's key, among those of a framework."""
    if key[0] == "grpo":  # NeMo RL has this section too, with no key in common.
        return len(key) > 1 and key[1] in Grpo.model_fields
    return key[0] in Config.model_fields


def read_override(override: str, where: str | None = None) -> tuple[Tree, Places]:
    place = where or f"Override {shown(override)}"
    key, (_, equals, text) = override_key(override), override.partition("=")
    if not equals or not all(key) or len(key) > MAX_DEPTH or override.lstrip().startswith("~"):
        found = f"{where}, {shown(override)}," if where else place
        raise UsageError(f"{found} is not key=value. Write it like sampling.temperature=0.7.")
    text, places = text.strip(), Places()
    # Only brackets and quotes ask for YAML, so that a path may hold `: ` or ` #`.
    if text.startswith(("{", "[", '"', "'")):
        value, places = read_yaml(text, lambda line: place, _is_variable, key)
    else:
        value = text if _is_variable(key) else scalar(text)
    return nested(key, value), {key[: end + 1]: place for end in range(len(key))} | places


def _is_variable(key: Key) -> bool:
    """Environment variables are text, and reach the engine as they were written."""
    return (len(key) == 4 and key[1:3] == ("options", "env")) or key[-2:-1] == ("env_vars",)
