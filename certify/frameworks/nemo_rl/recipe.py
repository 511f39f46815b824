"""A recipe with its overrides, read key by key, so that whatever is not read can be named."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from certify.config.interpolation import Unresolved, resolve
from certify.config.tree import override_key, read_override
from certify.core.errors import UsageError
from certify.core.maps import Key, find, leaves, merge, nested
from certify.core.resolved import DEFAULT, Setting
from certify.core.schema import Config
from certify.core.wording import shown, suggestion
from certify.frameworks.nemo_rl.inheritance import Family

ABSENT: Any = object()
# A config goes into a signed report, which is meant to be passed around.
SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|CREDENTIALS|(API|ACCESS|SIGNING)_KEY)(_|$)")


class Recipe:
    def __init__(self, family: Family) -> None:
        self.files, self.tree, self.places = family.files, family.tree, family.places
        self.changes: list[str] = []  # What overrides did to the policy.

    def override(self, override: str) -> None:
        """Hydra's `key=value`, `+key=value` and `~key`. Under `policy`, the + may be left out."""
        key, sign = override_key(override), override.lstrip()[:1]
        before = find(self.tree, key, ABSENT)
        if before is ABSENT and sign != "+" and (sign == "~" or key[0] != "policy"):
            siblings = find(self.tree, key[:-1])
            known = [*siblings] if isinstance(siblings, dict) else []
            hint = suggestion(key[-1], known) or suggestion(
                key[0], {*self.tree, *Config.model_fields} - {key[0]}
            )
            raise UsageError(
                f"Override {shown(override)}: neither the recipe nor certify has the key "
                f"{shown('.'.join(key))}.{hint} To add a key, start it with +."
            )
        if sign == "~":
            del find(self.tree, key[:-1])[key[-1]]
            if key[0] == "policy":
                self.changes.append(f"{'.'.join(key)} removed")
            return
        change, places = read_override(override)
        for leaf, value in leaves(change):
            before = find(self.tree, leaf, ABSENT)
            if key[0] == "policy" and value != before and not SECRET.search(leaf[-1]):
                self.changes.append(changed(".".join(leaf), before, value))
        self.tree = merge(self.tree, change)
        self.places |= places

    def section(self, dotted: str) -> "KeyReader":
        home = tuple(dotted.split("."))
        if len(home) > 1:
            self.section(".".join(home[:-1]))
        values = find(self.tree, home)
        if isinstance(values, str):
            values = self.value(home)
            self.tree = merge(self.tree, nested(home, values))
        if not isinstance(values, dict | None):
            raise UsageError(
                f"{self.place(home)}: {dotted}={shown(values)}, but {dotted} is a section. "
                "Set its keys."
            )
        return KeyReader(self, dotted, {name: (*home, name) for name in values or {}})

    def value(self, key: Key) -> Any:
        value = find(self.tree, key)
        if "${" not in str(value) and value != "???":
            return value
        try:
            return resolve(self.tree, key)
        except Unresolved as error:
            dotted = ".".join(key)
            raise UsageError(
                f"{self.place(key)}: {dotted}={shown(value)} cannot be resolved: "
                f"{str(error).rstrip('.')}. Mend it, or override {dotted}."
            ) from None

    def place(self, key: Key) -> str:
        return self.places.get(key) or (self.place(key[:-1]) if key else DEFAULT)

    def is_own(self, key: Key) -> bool:
        """Whether the user wrote it for this recipe. A base file sets every back end's keys."""
        own = (f"{self.files[0]}, line",) if len(self.files) > 1 else ()
        return self.place(key).startswith(("Override", *own))


@dataclass
class KeyReader:
    recipe: Recipe
    home: str  # Where to override its keys.
    keys: dict[str, Key]  # Where each one is written.
    forced: dict[str, Setting] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)

    def take(self, name: str, default: Any = None) -> Setting:
        """Null is the default too."""
        self.read.add(name)
        dotted = f"{self.home}.{name}"
        if name in self.forced:
            return Setting(self.forced[name].value, dotted, self.forced[name].place)
        if name not in self.keys:
            return Setting(default, dotted)
        value, place = self.recipe.value(self.keys[name]), self.recipe.place(self.keys[name])
        return Setting(default if value is None else value, dotted, place)

    def flag(self, name: str, default: bool = False) -> Setting:
        setting = self.take(name, default)
        if setting.value not in (True, False):
            raise UsageError(
                f"{setting.place}: {setting.key}={shown(setting.value)} is not valid. "
                "Use true or false, without quotes."
            )
        return setting

    def given(self, names: Iterable[str]) -> dict[str, Setting]:
        return {name: it for name in names if (it := self.take(name)).value is not None}

    def inner(self, name: str) -> "KeyReader":
        self.read.add(name)
        written = ".".join(self.keys[name]) if name in self.keys else f"{self.home}.{name}"
        keys = self.recipe.section(written).keys if name in self.keys else {}
        return KeyReader(self.recipe, f"{self.home}.{name}", keys)

    def skip(self, patterns: Iterable[str]) -> None:
        """These have no bearing on a logprob, and are not even resolved."""
        for pattern in patterns:
            self.read |= {name for name in self.keys if fnmatchcase(name, pattern)}

    def written(self, name: str) -> Setting:
        """Not resolved, and not counted as read."""
        if (key := self.keys.get(name)) is None:
            return Setting(None, f"{self.home}.{name}")
        return Setting(find(self.recipe.tree, key), ".".join(key), self.recipe.place(key))

    def unread(self) -> dict[str, Setting]:
        return {name: self.written(name) for name in self.keys if name not in self.read}


def changed(key: str, before: Any, after: Any) -> str:
    return f"{key} is {shown(after)}" + ("" if before is ABSENT else f", not {shown(before)}")
