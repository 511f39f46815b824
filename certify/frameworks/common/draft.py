"""The config that a recipe amounts to, while it is put together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from certify.config.tree import Places, Tree, is_ours, override_key, read_override
from certify.core.maps import find, leaves, merge, nested
from certify.core.resolved import Finding, Kind, Setting
from certify.core.schema import Role
from certify.core.wording import spelt, suggestion
from certify.frameworks.common.recipe import ABSENT, SECRET, KeyReader, Recipe

# What stands in for a setting that a run does not take from the recipe.
SIZED = "the suite sizes lengths and memory, in place of"
BATCHED = "the suite's own scoring batches and log-softmax stand in for"
OUR_KERNELS = "{}, certify's kernels stand in for"


class Draft:
    def __init__(self, recipe: Recipe, overrides: Sequence[str]) -> None:
        for override in overrides:
            if not is_ours(override_key(override)):
                recipe.apply(override)
        self.recipe = recipe
        # What is set in certify's own keys, which apply last.
        self.asked, self.asked_places = _our_keys(recipe, overrides)
        self.tree: Tree = {}
        self.places: Places = {}
        self.settings: dict[str, Setting] = {}
        self.findings: list[Finding] = []
        self.left_out: list[Finding] = []
        self.notes: list[str] = []
        self.replaced: defaultdict[str, dict[str, Any]] = defaultdict(dict)

    def put(self, dotted: str, setting: Setting) -> None:
        key = tuple(dotted.split("."))
        self.tree = merge(self.tree, nested(key, setting.value))
        place = f"{setting.place} ({setting.key})"
        self.places |= {key[: end + 1]: place for end in range(len(key))}
        self.settings[dotted] = setting

    def final(self, dotted: str) -> Any:
        key = tuple(dotted.split("."))
        return find(self.asked, key, find(self.tree, key))

    def overridden(self, dotted: str) -> bool:
        return find(self.asked, tuple(dotted.split(".")), ABSENT) is not ABSENT

    def options(self, role: Role, settings: dict[str, Setting], *, kernels: bool = False) -> None:
        """Pass settings on to the engine. With `kernels`, they choose among its own kernels."""
        engine = self.final(f"{role}.engine")
        if engine != self.settings[f"{role}.engine"].value:
            self.stand_in(f"{role}.engine={engine} stands in for", settings)
        elif kernels and self.final(f"{role}.stack") == "invariant":
            self.stand_in(OUR_KERNELS.format(f"for {role}"), settings)
        else:
            for name, setting in settings.items():
                self.put(f"{role}.options.{name}", setting)

    def environment(self, role: Role, variables: KeyReader) -> dict[str, str]:
        if secrets := [name for name in variables.keys if SECRET.search(name)]:
            self.notes.append(
                f"{role} takes {', '.join(secrets)} from the shell, to keep it secret"
            )
        found = variables.given(name for name in variables.keys if name not in secrets)
        for name, setting in found.items():
            self.put(f"{role}.options.env.{name}", replace(setting, value=str(setting.value)))
        return {name: str(setting.value) for name, setting in found.items()}

    def stand_in(self, what: str, settings: dict[str, Setting]) -> None:
        self.replaced[what] |= {name: setting.value for name, setting in settings.items()}

    def add(self, kind: Kind, setting: Setting, problem: str, fix: str, source: str = "") -> None:
        if (finding := Finding(kind, setting, problem, fix, source)) not in self.findings:
            self.findings.append(finding)

    def unsupported(self, setting: Setting, what: str, instead: Any = ABSENT) -> None:
        fix = self.recipe.fix(setting.key, instead)
        self.add("unsupported", setting, f"certify cannot run {what}.", fix)

    def obstacle(self, setting: Setting, problem: str, fix: str, source: str) -> None:
        """The job cannot be bitwise with it, and a run goes without it. So no run may pass."""
        self.add("reason", setting, problem, fix, source)
        self.left_out.append(Finding("reason", setting, problem, fix, source))
        self.stand_in("a run goes without", {setting.key: setting})

    def ignored(self, setting: Setting, why: str, fix: str, source: str) -> None:
        self.add("ignored", setting, why, fix, source)

    def require_off(self, setting: Setting, what: str) -> None:
        if setting.value:
            self.unsupported(setting, what, 0 if type(setting.value) is int else False)

    def switch(self, section: KeyReader, default: bool = False, key: str = "enabled") -> Setting:
        """A section's switch. Its other keys only tune what that switches on."""
        enabled = section.flag(key, default)
        for name, setting in section.unread().items():
            if suggestion(name, [key]) and "_" not in name and isinstance(setting.value, bool):
                fix = f"Set {enabled.key}={spelt(setting.value)}, and remove this key."
                self.add("unsupported", setting, f"The switch is called {key}.", fix)
        return enabled

    def inactive(self, section: KeyReader, why: str, source: str) -> None:
        """A back end that is not in use."""
        for name, setting in section.unread().items():
            if section.recipe.is_own(section.keys[name]) and setting.value is not None:
                self.ignored(setting, why, "Remove it, or change the back end.", source)

    def finish(self, section: KeyReader) -> None:
        """Any key that is left may change a logprob."""
        for name, setting in section.unread().items():
            if not is_off(setting.value):
                problem = "certify does not know what this key does to a logprob."
                problem += suggestion(self.recipe.spell(name), map(self.recipe.spell, section.read))
                fix = f"If it does nothing: {self.recipe.fix(setting.key)}"
                shown = replace(setting, value="...") if SECRET.search(name) else setting
                self.add("unsupported", shown, problem, fix)


def is_off(value: Any) -> bool:
    """A bare false is not: it may turn off something that is on by default."""
    switch = value.get("enabled", value.get("enable")) if isinstance(value, dict) else None
    return value in (None, {}) or switch is False


def _our_keys(recipe: Recipe, overrides: Sequence[str]) -> tuple[Tree, Places]:
    """Keys of a certify config, from the recipe's files and then from overrides."""
    asked: Tree = {}
    places: Places = {}
    for key in [key for key, _ in leaves(recipe.tree) if key and is_ours(key)]:
        asked = merge(asked, nested(key, recipe.value(key)))
        places |= {key[: end + 1]: recipe.place(key[: end + 1]) for end in range(len(key))}
    for override in overrides:
        if is_ours(override_key(override)):
            change, changed_places = read_override(override)
            asked, places = merge(asked, change), places | changed_places
    return asked, places
