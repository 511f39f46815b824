"""A recipe with its overrides, read key by key, so that whatever is not read can be named."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from certify.config.tree import Places, Tree, read_override
from certify.core.errors import UsageError
from certify.core.maps import Key, find, leaves, merge, nested
from certify.core.resolved import DEFAULT, Setting
from certify.core.wording import shown, spelt

ABSENT: Any = object()
# A config goes into a signed report, which is meant to be passed around.
SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|CREDENTIALS|(API|ACCESS|SIGNING)_KEY)(_|$)|_(token|key)$"
)


class Recipe:
    framework: str
    policy: tuple[str, ...] = ()  # The sections that set up the two sides. None means all.
    others: tuple[str, ...] = ()  # Those of which a few keys are read.

    def __init__(self, files: list[Path], tree: Tree, places: Places) -> None:
        self.files, self.tree, self.places = files, tree, places
        self.changes: list[str] = []  # What overrides did to the policy.

    def apply(self, override: str, place: str | None = None) -> None:
        """With a `place`, it is an argument of the job, and no departure from the recipe."""
        self.change(*read_override(override, place), noted=place is None)

    def change(self, change: Tree, places: Places, *, noted: bool) -> None:
        for leaf, value in leaves(change):
            before = find(self.tree, leaf, ABSENT)
            if noted and self._is_told(leaf) and value != before:
                self.changes.append(changed(self.spell(".".join(leaf)), before, value))
        self.tree = merge(self.tree, change)
        self.places |= places

    def remove(self, key: Key, *, noted: bool) -> None:
        if find(self.tree, key, ABSENT) is not ABSENT:
            del find(self.tree, key[:-1])[key[-1]]
        if noted and self._is_told(key):
            self.changes.append(f"{'.'.join(key)} removed")

    def _is_told(self, key: Key) -> bool:
        return (key[0] in self.policy or not self.policy) and not SECRET.search(key[-1])

    def spell(self, dotted: str) -> str:
        """A key as the framework's users write it."""
        return dotted

    def fix(self, key: str, value: Any = ABSENT) -> str:
        """The sentence that sets a key, or without a value removes it."""
        return self.removal(key) if value is ABSENT else f"Set {key}={spelt(value)}."

    def removal(self, key: str) -> str:
        return f"Remove {key}."

    def root(self) -> "KeyReader":
        return KeyReader(self, "", {name: (name,) for name in self.tree})

    def section(self, dotted: str) -> "KeyReader":
        home = tuple(dotted.split("."))
        if len(home) > 1:
            self.section(".".join(home[:-1]))
        values = find(self.tree, home)
        if isinstance(values, str):
            values = self.value(home)
            self.tree = merge(self.tree, nested(home, values))
        if not isinstance(values, dict | None):
            name = self.spell(dotted)
            raise UsageError(
                f"{self.place(home)}: {name}={shown(values)}, but {name} is a section. "
                "Set its keys."
            )
        return KeyReader(self, dotted, {name: (*home, name) for name in values or {}})

    def value(self, key: Key) -> Any:
        return find(self.tree, key)

    def place(self, key: Key) -> str:
        return self.places.get(key) or (self.place(key[:-1]) if key else DEFAULT)

    def is_own(self, key: Key) -> bool:
        """Whether the user wrote it for this recipe. A base file sets every back end's keys."""
        own = (f"{self.files[0]}, line",) if len(self.files) > 1 else ()
        return self.place(key).startswith(("Override", "argument", *own))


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
        dotted = self.recipe.spell(self._path(name))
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

    def size(self, name: str, default: int) -> Setting:
        setting = self.take(name, default)
        if type(setting.value) is not int:
            raise UsageError(
                f"{setting.place}: {setting.key}={shown(setting.value)} is not valid. "
                "Use a whole number."
            )
        return setting

    def given(self, names: Iterable[str]) -> dict[str, Setting]:
        return {name: it for name in names if (it := self.take(name)).value is not None}

    def inner(self, name: str) -> "KeyReader":
        self.read.add(name)
        written = ".".join(self.keys[name]) if name in self.keys else self._path(name)
        keys = self.recipe.section(written).keys if name in self.keys else {}
        return KeyReader(self.recipe, self._path(name), keys)

    def skip(self, patterns: Iterable[str]) -> None:
        """These have no bearing on a logprob, and are not even resolved."""
        self.read.update(self.matching(patterns))

    def matching(self, patterns: Iterable[str]) -> list[str]:
        patterns = list(patterns)
        return [name for name in self.keys if any(fnmatchcase(name, it) for it in patterns)]

    def written(self, name: str) -> Setting:
        """Not resolved, and not counted as read."""
        if (key := self.keys.get(name)) is None:
            return Setting(None, self.recipe.spell(self._path(name)))
        dotted = self.recipe.spell(".".join(key))
        return Setting(find(self.recipe.tree, key), dotted, self.recipe.place(key))

    def unread(self) -> dict[str, Setting]:
        return {name: self.written(name) for name in self.keys if name not in self.read}

    def _path(self, name: str) -> str:
        return f"{self.home}.{name}" if self.home else name


def changed(key: str, before: Any, after: Any) -> str:
    return f"{key} is {shown(after)}" + ("" if before is ABSENT else f", not {shown(before)}")
