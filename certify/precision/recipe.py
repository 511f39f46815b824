"""A Transformer Engine precision file, read as Megatron reads it while global FP8 is off."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from certify.config.yamltree import read_yaml
from certify.core.errors import UsageError
from certify.core.maps import Key, find
from certify.core.schema import ROLES, Role
from certify.core.textfile import MIB, read_text
from certify.core.wording import shown, suggestion

CONFIG_TYPE = "transformer_engine_config_type"
SWITCHES = (
    "override_quantized_autocast",
    "override_nonquantized_autocast",
    "tp_only_amax_red",
    "inherit_model_init_context",
    "fp8_param",
    "fp4_param",
)
FORMATS = ("fp8_quantization_recipe", "fp4_quantization_recipe")
FIELDS = (*FORMATS, *SWITCHES, "fp8_format", "recipe_attrs", "custom_recipe_factory")
_NEIGHBOURS = "a row's scale depends on the other rows of its batch, so it cannot be invariant"
REFUSED = {
    "tensorwise": f"in per-tensor FP8 {_NEIGHBOURS}",
    "delayed": "in per-tensor FP8 a row's scale depends on earlier batches, so it cannot be "
    "invariant",
    "nvfp4": f"in NVFP4 {_NEIGHBOURS}",
    "custom": "certify cannot run a custom recipe",
}


@dataclass(frozen=True)
class Matcher:
    name: str
    enabled: bool
    pattern: str = ""
    config: str = ""

    def matches(self, module: str) -> bool:
        return self.enabled and fnmatchcase(module, self.pattern)


@dataclass(frozen=True)
class Rule:
    """What one config asks of one side."""

    format: str | None  # "mxfp8" or "blockwise". None is BF16.
    overrides: bool  # Without this, the module follows the global setting, which is BF16.
    stored: bool

    @property
    def quantises(self) -> bool:
        return self.format is not None and self.overrides

    @property
    def stores(self) -> str | None:
        """None unless it quantises."""
        return (self.format if self.stored else "bf16") if self.quantises else None


def locate_recipe(recipe: str) -> Path:
    """A file, or else a shipped recipe by its name."""
    path, package = os.path.expanduser(recipe), Path(__file__).parents[1]
    folders = (root / "configs" / "precision" for root in (package.parent, package))
    shipped = {file.stem: file for folder in folders for file in sorted(folder.glob("*.cfg"))}
    if recipe in shipped and not os.path.isfile(path):
        return shipped[recipe]
    if not os.path.exists(path):
        raise UsageError(
            f"precision.recipe={recipe} is neither a file nor a shipped recipe."
            f"{suggestion(recipe, shipped)} Name a file or one of: {', '.join(shipped)}."
        )
    return Path(path)


class PrecisionFile:
    """As in Megatron, a config is read only once some module is given it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, MIB)
        tree, self._places = read_yaml(text, lambda line: f"{path}, line {line}", _is_text)
        if not isinstance(tree, dict) or not tree.get("matchers"):
            raise UsageError(
                f"{path} has no matchers. A precision file names recipes under `configs`, and "
                "gives them to modules under `matchers`."
            )
        self._tree = tree
        self.matchers = [self._matcher(name) for name in self._map("matchers")]

    def match(self, module: str) -> Matcher | None:
        return next((matcher for matcher in self.matchers if matcher.matches(module)), None)

    def rule(self, config: str, role: Role) -> Rule:
        """Generation follows `evaluation_recipe` where there is one."""
        key = "configs", config
        parts = self._map(*key, known=(CONFIG_TYPE, "training_recipe", "evaluation_recipe"))
        self._choice((*key, CONFIG_TYPE), ("TEQuantizationParams",))
        self._map(*key, "training_recipe")
        evaluates = role == "generation" and "evaluation_recipe" in parts
        return self._rule((*key, "evaluation_recipe" if evaluates else "training_recipe"))

    def one_sided(self) -> Iterator[tuple[str, Role]]:
        """The matchers that would quantise on only one side, each with that side."""
        for matcher in (it for it in self.matchers if it.enabled):
            roles = [role for role in ROLES if self.rule(matcher.config, role).quantises]
            if len(roles) == 1:
                yield matcher.name, roles[0]

    def _rule(self, key: Key) -> Rule:
        fields = self._map(*key, known=FIELDS)
        on = {name for name in SWITCHES if self._switch((*key, name))}
        if "inherit_model_init_context" in on and fields.keys() & {"fp8_param", "fp4_param"}:
            problem = "cannot be combined with fp8_param or fp4_param. Remove one"
            raise self._error((*key, "inherit_model_init_context"), problem)
        for name, valid in zip(FORMATS, (("mxfp8", "blockwise", None), (None,)), strict=True):
            if reason := REFUSED.get(str(fields.get(name))):
                raise self._error((*key, name), f"is {fields[name]}: {reason}. Use MXFP8 or BF16")
            self._choice((*key, name), valid)
        if (format := fields.get("fp8_quantization_recipe")) is None:
            return Rule(format=None, overrides=False, stored=False)
        if "fp8_format" in fields:  # The two differ only in the format of gradients.
            self._choice((*key, "fp8_format"), ("e4m3", "hybrid"))
        if fields.get("recipe_attrs"):
            raise self._error((*key, "recipe_attrs"), "would be ignored. Remove it")
        rule = Rule(format, "override_nonquantized_autocast" in on, "fp8_param" in on)
        if rule.stored and not rule.overrides:
            problem = "stores FP8, but the module would compute in BF16. Add "
            raise self._error((*key, "fp8_param"), problem + "override_nonquantized_autocast: true")
        return rule

    def _matcher(self, name: str) -> Matcher:
        key = "matchers", name
        fields = self._map(*key)
        if not self._switch((*key, "enabled")):
            return Matcher(name, enabled=False)
        self._choice((*key, "type"), ("glob",))
        self._choice((*key, "config"), tuple(self._map("configs")))
        pattern = fields.get("pattern")
        if not pattern or not isinstance(pattern, str):
            raise self._error((*key, "pattern"), 'must be a glob. Write it like "*.linear_fc1"')
        return Matcher(name, True, pattern, fields["config"])

    def _map(self, *key: str, known: tuple[str, ...] = ()) -> dict[str, Any]:
        value = find(self._tree, key)
        if not isinstance(value, dict):
            hint = ", or {} for BF16" if key[-1].endswith("_recipe") else ""
            raise self._error(key, f"is {_found(value)}. Write `key: value` lines under it{hint}")
        for name in value:
            if known and name not in known:
                problem = f"is not known.{suggestion(name, known)} Use {', '.join(known)}"
                raise self._error((*key, name), problem)
        return value

    def _switch(self, key: Key) -> bool:
        """Megatron would take the text "false" as true."""
        value = find(self._tree, key)
        if value not in (None, True, False):
            raise self._error(key, f"is {shown(value)}. Write true or false, without quotes")
        return bool(value)

    def _choice(self, key: Key, valid: tuple[str | None, ...]) -> None:
        if (value := find(self._tree, key)) not in valid:
            choices = " or ".join(choice or "null" for choice in valid) or "a name under configs"
            raise self._error(key, f"is {_found(value)}. Use {choices}")

    def _error(self, key: Key, problem: str) -> UsageError:
        places = self._places
        known = (places[key[:end]] for end in range(len(key), 0, -1) if key[:end] in places)
        return UsageError(f"{next(known, self.path)}: {'.'.join(key)} {problem}.")


def _found(value: object) -> str:
    return "missing or empty" if value in (None, "") else shown(value)


def _is_text(key: Key) -> bool:
    return len(key) == 3 and key[0] == "matchers" and key[2] in ("pattern", "config")
