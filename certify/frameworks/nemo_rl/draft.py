"""The config that a recipe amounts to, while it is put together."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from certify.config.tree import Places, Tree
from certify.core.maps import find, merge, nested
from certify.core.resolved import Finding, Kind, Setting
from certify.core.schema import Role
from certify.core.wording import spelt, suggestion
from certify.frameworks.nemo_rl import sources
from certify.frameworks.nemo_rl.inheritance import REPLACE
from certify.frameworks.nemo_rl.recipe import ABSENT, SECRET, KeyReader

# What stands in for a setting that a run does not take from the recipe.
SIZED = "the suite sizes lengths and memory, in place of"
BATCHED = "the suite's own scoring batches and log-softmax stand in for"
OUR_KERNELS = "{}, certify's kernels stand in for"


class Draft:
    def __init__(self, asked: Tree) -> None:
        self.asked = asked  # What is set in certify's own keys, which apply last.
        self.tree: Tree = {}
        self.places: Places = {}
        self.settings: dict[str, Setting] = {}
        self.findings: list[Finding] = []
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
        override = f"'~{setting.key}'" if instead is ABSENT else f"{setting.key}={spelt(instead)}"
        self.add("unsupported", setting, f"certify cannot run {what}.", f"Override it: {override}.")

    def ignored(self, setting: Setting, why: str, fix: str, source: str) -> None:
        self.add("ignored", setting, why, fix, source)

    def require_off(self, setting: Setting, what: str) -> None:
        if setting.value:
            self.unsupported(setting, what, 0 if type(setting.value) is int else False)

    def switch(self, section: KeyReader, default: bool = False) -> Setting:
        """A section's `enabled`. Its other keys only tune what that switches on."""
        enabled = section.flag("enabled", default)
        for name, setting in section.unread().items():
            if suggestion(name, ["enabled"]) and isinstance(setting.value, bool):
                fix = f"Set {enabled.key}={spelt(setting.value)}, and remove this key."
                self.add("unsupported", setting, "The switch is called enabled.", fix)
        return enabled

    def inactive(self, section: KeyReader, why: str) -> None:
        """A back end that is not in use."""
        for name, setting in section.unread().items():
            if section.recipe.is_own(section.keys[name]) and setting.value is not None:
                self.ignored(setting, why, "Remove it, or change the back end.", sources.BACK_ENDS)

    def finish(self, section: KeyReader) -> None:
        """Any key that is left may change a logprob."""
        for name, setting in section.unread().items():
            if name == REPLACE:
                why = "It replaces only top-level sections, so this one was merged."
                self.ignored(setting, why, "Set each inherited key.", sources.INHERITANCE)
            elif not is_off(setting.value):
                problem = "certify does not know what this key does to a logprob."
                fix = f"If it does nothing, override it: '~{setting.key}'."
                self.add("unsupported", setting, problem + suggestion(name, section.read), fix)


def is_off(value: Any) -> bool:
    """A bare false is not: it may turn off something that is on by default."""
    return value in (None, {}) or (isinstance(value, dict) and value.get("enabled") is False)
