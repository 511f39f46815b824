"""A config, with where each of its settings came from and what was noticed on the way."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from certify.core.schema import ROLES, Config
from certify.core.wording import spelt

Kind = Literal[
    "reason",  # Why the two sides cannot be bitwise.
    "ignored",  # A key that its framework drops in silence.
    "unsupported",  # A setting that `run` cannot honour, and so refuses.
    "caution",  # A rule that holds in some versions, or that is not proven.
]
DEFAULT = "default"
ARITHMETIC = "follows from the number formats"  # As a rule's source.
OUR_STACKS = "generation.stack=invariant training.stack=invariant"
OUR_KERNELS = f"use certify's kernels on both sides: {OUR_STACKS}"
PREFERRED = [("router", "fp32"), ("layout.tp", 1)]  # By the recipes that reach zero.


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


def must_set(kind: Kind, setting: Setting, problem: str, value: Any, source: str) -> Finding:
    return Finding(kind, setting, problem, f"Set {setting.key}={spelt(value)}.", source)


@dataclass(frozen=True)
class Resolved:
    """A framework's subclass has its own spelling of keys, and its own rules."""

    config: Config
    # By dotted config key. A recipe adds some that a config lacks, such as `generation.dtype`.
    settings: dict[str, Setting]
    files: list[str] = field(default_factory=list)  # The named one first.
    is_recipe: bool = False
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How a run departs from the recipe.

    def get(self, name: str, default: Any = None) -> Setting:
        return self.settings.get(name) or Setting(default, self.key(name))

    def key(self, name: str) -> str:
        """How to set what is not set yet."""
        return name

    def our_kernels(self) -> str:
        """How to switch certify's kernels on, as a sentence."""
        return f"To match them, {OUR_KERNELS}."

    def as_written(self, setting: Setting) -> Setting:
        """An FP8 setting holds its format, where its key may be only a switch."""
        return setting

    def overridden_options(self) -> list[str]:
        """Engine options that a side sets over the model's own."""
        return []

    def own_rules(self) -> Iterator[Finding]:
        return iter(())

    def engine_rules(self) -> Iterator[Finding]:
        """About how it drives an engine whose own kernels both sides use."""
        return iter(())

    def unequal(self, name: str, kind: Kind, what: str, source: str) -> Iterator[Finding]:
        generation, training = (self.settings.get(f"{role}.{name}") for role in ROLES)
        if generation and training and generation.value != training.value:
            both = f"generation has {spelt(generation.value)}, and training {spelt(training.value)}"
            # Training should change if generation has the better value, or no key of its own.
            keep = (name, generation.value) in PREFERRED or generation.key == training.key
            wrong, right = (training, generation) if keep else (generation, training)
            yield must_set(kind, wrong, f"{what}: {both}.", right.value, source)

    def origins(self, message: str) -> str:
        """Sentences that put the settings that an engine's message names in the recipe's terms."""
        words = {word.rstrip(".") for word in re.findall(r"[\w.]+", message)}
        named = {
            setting.key: setting
            for name, setting in self.settings.items()
            if not (name.endswith(".stack") and setting.place == DEFAULT)
            if setting.key != name and {name, name.partition(".options.")[2] or name} & words
        }
        return "".join(f" In the recipe, see {key} ({it.place})." for key, it in named.items())
