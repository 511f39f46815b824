"""A config, with where each of its settings came from and what was noticed on the way."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from certify.core.schema import Config

Kind = Literal[
    "reason",  # Why the two sides cannot be bitwise.
    "ignored",  # A key that NeMo RL drops in silence.
    "unsupported",  # A setting that `run` cannot honour, and so refuses.
    "caution",  # A rule that holds in some versions, or that is not proven.
]
DEFAULT = "default"


@dataclass(frozen=True)
class Setting:
    value: Any
    key: str  # The key that overrides it, in the file's own terms.
    place: str = DEFAULT


@dataclass(frozen=True)
class Finding:
    kind: Kind
    setting: Setting
    problem: str
    fix: str
    source: str = ""  # Of the rule.


@dataclass(frozen=True)
class Resolved:
    config: Config
    # By dotted config key. A recipe adds some that a config lacks, such as `training.layout.cp`.
    settings: dict[str, Setting]
    files: list[str] = field(default_factory=list)  # The named one first.
    is_recipe: bool = False
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How a run departs from the recipe.

    def origins(self, message: str) -> str:
        """Sentences that put the settings that an engine's message names in the recipe's terms."""
        words = {word.rstrip(".") for word in re.findall(r"[\w.]+", message)}
        named = {
            setting.key: setting
            for name, setting in self.settings.items()
            if setting.key != name and {name, name.partition(".options.")[2] or name} & words
        }
        return "".join(f" In the recipe, see {key} ({it.place})." for key, it in named.items())
